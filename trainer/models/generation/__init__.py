"""Text generation: search, logits processing and the KV cache."""
