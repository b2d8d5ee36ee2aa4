"""Text to token ids, with truncation and loss masks."""
