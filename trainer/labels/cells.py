"""Goes when its importers have moved."""

from trainer.labels.scan import labels_in  # noqa: F401
