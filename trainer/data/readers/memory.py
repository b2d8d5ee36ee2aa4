"""Rows that came from Python, in the file that stands for them while a job runs.

Its first line describes the table, and each other is a row, all as JSON. Equal rows give equal bytes,
whatever held them, so a job resumes. A run's identity has their digest: the bytes must never change.
"""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trainer.data.readers.part import Located, Part, located


class Spooled(Part):
    description = "in memory"

    def __init__(self, file: Path) -> None:
        self.name = file.name
        self._file = file
        with file.open("rb") as lines:
            header = json.loads(next(lines))
        self.columns = header["columns"]
        self.has_header = header["has_header"]
        self.class_names = header["class_names"]

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[Located]:
        with self._file.open("rb") as lines:
            next(lines)
            yield from located(map(json.loads, lines), self.name)
