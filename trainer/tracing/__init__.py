"""Tracing TensorFlow graphs once, and reusing their parts."""
