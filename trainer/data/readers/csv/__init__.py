"""CSV and TSV: the dialect, the header and the rows."""
