"""Goes when its importers have moved."""

from trainer.data.readers.in_memory import as_files, rows_of  # noqa: F401
