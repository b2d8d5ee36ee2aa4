"""What a table's records mean: texts with labels, prompts with completions, or conversations."""
