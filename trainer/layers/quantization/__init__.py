"""Frozen matrices in 4 bits, for QLoRA: their format, their quantisation on the host, and their products."""
