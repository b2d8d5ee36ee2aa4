"""What sentence-transformers stores beside a model: pooling, further layers and prompts."""
