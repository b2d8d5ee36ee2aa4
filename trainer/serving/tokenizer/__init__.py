"""Hugging Face tokenizers as TensorFlow ops."""
