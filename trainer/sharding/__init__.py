"""Weights that are cut into a part for each replica, and put together only while they are needed."""
