"""Feature extraction from a model that is not trained."""
