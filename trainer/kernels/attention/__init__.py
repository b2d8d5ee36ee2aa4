"""The flash attention kernel, for packed rows."""
