"""Goes when its importers have moved."""

from trainer.data.formats.fields import TextFields, of_texts  # noqa: F401
