"""Finds, downloads, checks and reads a checkpoint's files. Never runs their code or pickles."""
