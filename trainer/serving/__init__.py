"""A SavedModel for TensorFlow Serving, with its tokenizer inside."""
