"""The fused bias, activation and dropout kernel."""
