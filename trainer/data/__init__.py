"""From the user's files to packed batches: readers, the token cache, order and layout. NumPy only."""
