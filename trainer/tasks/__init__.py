"""The tasks: how each reads and encodes its data, and its loss, metrics and predictions.

A shipped task is a folder here. Its task.py and any settings.py are found by their names, so no other file
lists them. Settings are read before TensorFlow may load, so neither a settings.py nor an __init__.py may
import it.
"""
