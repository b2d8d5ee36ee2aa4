"""One transformer built from a spec, its heads, and generation."""
