"""Arrow and Parquet files."""
