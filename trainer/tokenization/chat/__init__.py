"""Chat templates: rendering a conversation, and finding the assistant's replies for its loss mask."""
