"""Writes a model as a SavedModel, and checks the result against predict."""
