"""From the user's files to packed batches: readers, the token cache, shuffling and packing. NumPy only."""
