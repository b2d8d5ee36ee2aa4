"""Goes when its importers have moved."""

from trainer.data.formats.columns import Needs  # noqa: F401
