"""Parquet files."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.data import limits
from trainer.data.files.streams import open_bytes
from trainer.data.readers.arrow.column_types import class_names_in
from trainer.data.readers.arrow.ipc import ROWS_AT_ONCE, rows_in
from trainer.data.readers.part import Located, Part, located
from trainer.errors import UserError


def _chunks_of(group: Any) -> list[Any]:
    return [group.column(index) for index in range(group.num_columns)]


def _mean_row_bytes(group: Any) -> int:
    """A list of equal values takes next to no room in the file, but a pointer each in memory."""
    sizes = (max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in _chunks_of(group))
    return sum(sizes) // max(group.num_rows, 1)


def _dictionary_bytes(chunk: Any) -> int:
    """About the size of a column's distinct values. The longest of them may be in every row."""
    if not chunk.has_dictionary_page:
        return 0
    packed = max(chunk.data_page_offset - chunk.dictionary_page_offset, 0)
    return packed * chunk.total_uncompressed_size // max(chunk.total_compressed_size, 1)


class Parquet(Part):
    description = "Parquet"
    fills_with_nulls = True

    def __init__(self, file: Path) -> None:
        self.name = file.name
        self._file = file
        with self._open() as parquet:
            schema = parquet.schema_arrow
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            self._check_sizes(groups)
            self._rows_at_once = min(map(self._safe_batch_size, groups), default=1)
        self.columns = schema.names
        self.class_names = class_names_in(schema)

    def _check_sizes(self, groups: list[Any]) -> None:
        """From the file's own account of them, since pyarrow unpacks a page whole, however large it is."""
        if any(_mean_row_bytes(group) > limits.RECORD_BYTES for group in groups):
            raise limits.too_long(self.name)
        chunks = [chunk for group in groups for chunk in _chunks_of(group)]
        unpacked = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
        limits.check_expansion(unpacked, self._file.stat().st_size, str(self._file))

    @staticmethod
    def _safe_batch_size(group: Any) -> int:
        largest_row = max(_mean_row_bytes(group), *map(_dictionary_bytes, _chunks_of(group)), 1)
        return max(min(ROWS_AT_ONCE, limits.RECORD_BYTES // largest_row), 1)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow.parquet  # Slow to import, and most jobs read no Parquet.

        with open_bytes(self._file) as stream:
            try:
                yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            except (pyarrow.ArrowException, ValueError, OverflowError, MemoryError) as error:
                raise UserError(f"{self._file} is a damaged or cut-off Parquet file ({error}).") from error

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[Located]:
        with self._open() as parquet:
            batches = parquet.iter_batches(batch_size=self._rows_at_once, use_threads=False)
            yield from located(rows_in(parquet.schema_arrow, batches, self.name), self.name)
