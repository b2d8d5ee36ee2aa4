"""Multi-head and grouped-query attention (GQA), with its masks and position encodings."""
