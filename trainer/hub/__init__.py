"""Loads and exports Hugging Face checkpoints."""
