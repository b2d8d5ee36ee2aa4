"""Keras 3 transformer blocks. Activations are [tokens, features]; no block knows its family."""
