"""Google Cloud Storage. Google's client is imported on first use."""
