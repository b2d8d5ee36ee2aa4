"""What a SavedModel's signatures are built from: a tokenizer as a graph, and batches from requests."""
