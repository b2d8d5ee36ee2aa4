"""Upgrades what an earlier release stored, when it is opened. No other package knows of a release."""
