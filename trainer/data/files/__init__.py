"""From a user's path to the local files that hold its data."""
