"""Goes when its importers have moved."""

from trainer.data.readers.columns import Column  # noqa: F401
