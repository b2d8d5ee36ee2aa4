"""A training run: starting or resuming it, the loop, and the hooks between steps."""
