"""Evaluation metrics. They run on the host."""
