"""Masked language modelling (MLM)."""
