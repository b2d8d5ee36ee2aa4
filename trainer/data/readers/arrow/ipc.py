"""Arrow files, as the datasets library's `save_to_disk` writes them, and what Parquet shares with them."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.data import limits
from trainer.data.files.streams import open_bytes
from trainer.data.readers.arrow.column_types import class_names_in, row_converter
from trainer.data.readers.cells import mark_as_json
from trainer.data.readers.json_records import parse_json_cell
from trainer.data.readers.part import Located, Part, located
from trainer.errors import UserError

ROWS_AT_ONCE = 2048
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def _slices(batch: Any) -> Iterator[Any]:
    """Pieces whose Python values fit in memory. A batch may hold a whole file."""
    for start in range(0, batch.num_rows, ROWS_AT_ONCE):
        piece = batch.slice(start, ROWS_AT_ONCE)
        if piece.nbytes <= limits.RECORD_BYTES:
            yield piece
        else:
            yield from (piece.slice(row, 1) for row in range(piece.num_rows))


def rows_in(schema: Any, batches: Iterable[Any], name: str) -> Iterator[tuple[Any, ...]]:
    """Each row's cells as Python values, with those of the type Json decoded."""
    convert = row_converter(schema, lambda text: mark_as_json(parse_json_cell(text)), name)
    number = 0
    for batch in batches:
        for piece in _slices(batch):
            if piece.num_rows == 1 and piece.nbytes > limits.RECORD_BYTES:
                raise limits.too_long(f"{name} row {number + 1}")
            for cells in zip(*(column.to_pylist() for column in piece.columns), strict=True):
                number += 1
                try:
                    cells = convert(cells)
                except UserError as error:
                    raise UserError(f"{name} row {number}: {error}") from error
                yield cells


class Arrow(Part):
    description = "Arrow"
    fills_with_nulls = True

    def __init__(self, file: Path) -> None:
        self.name = file.name
        self._file = file
        with self._open() as (schema, _):
            self.columns = schema.names
            self.class_names = class_names_in(schema)

    def _damaged(self, cause: object) -> UserError:
        return UserError(f"{self._file} is a damaged or cut-off Arrow file ({cause}). Save it again.")

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Iterable[Any]]]:
        import pyarrow.ipc  # Slow to import, and most jobs read no Arrow.

        with open_bytes(self._file) as stream:
            try:
                if stream.peek(6).startswith(b"ARROW1"):
                    reader = pyarrow.ipc.open_file(stream)
                    yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
                else:
                    reader = pyarrow.ipc.open_stream(stream)
                    yield reader.schema, self._to_the_end(reader, stream)
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
                raise self._damaged(error) from error

    def _to_the_end(self, batches: Iterable[Any], stream: Any) -> Iterator[Any]:
        """pyarrow takes a stream that is cut between two batches for a whole one."""
        yield from batches
        stream.seek(stream.tell() - len(_END_OF_STREAM))
        if stream.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
            raise self._damaged("it lacks its end")

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[Located]:
        with self._open() as (schema, batches):
            yield from located(rows_in(schema, map(_validated, batches), self.name), self.name)


def _validated(batch: Any) -> Any:
    batch.validate(full=True)  # damaged offsets would be followed into other memory
    return batch
