"""Parquet files."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.data.readers.arrow import class_names_in, located, rows_in
from trainer.data.readers.part import Located, Part
from trainer.data.readers.sources import open_bytes
from trainer.errors import UserError


class Parquet(Part):
    description = "Parquet"
    fills_with_nulls = True

    def __init__(self, file: Path) -> None:
        self.name = file.name
        self._file = file
        with self._open() as parquet:
            schema = parquet.schema_arrow
        self.columns = schema.names
        self.class_names = class_names_in(schema)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow.parquet  # Slow to import, and most jobs read no Parquet.

        with open_bytes(self._file) as stream:
            try:
                yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            except (pyarrow.ArrowException, ValueError, OverflowError) as error:
                raise UserError(f"{self._file} is a damaged or cut-off Parquet file ({error}).") from error

    def rows(self, skipped: Counter[str]) -> Iterator[Located]:
        with self._open() as parquet:
            batches = parquet.iter_batches(batch_size=2048, use_threads=False)
            yield from located(rows_in(batches), self.name)
