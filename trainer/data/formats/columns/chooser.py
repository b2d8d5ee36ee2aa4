"""Goes when its importers have moved."""

from trainer.data.formats.columns import Chooser  # noqa: F401
