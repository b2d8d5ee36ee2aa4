"""The fused cross-entropy kernel."""
