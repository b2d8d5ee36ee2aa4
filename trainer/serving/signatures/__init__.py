"""The `serving_text` signature of each kind of task: text in, and predictions out."""
