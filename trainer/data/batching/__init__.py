"""Which examples make a step, and how they are packed into arrays."""
