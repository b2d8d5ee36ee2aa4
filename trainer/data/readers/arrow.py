"""Arrow and Parquet files, with the ClassLabel and Json types of the datasets library."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.data import limits
from trainer.data.files.streams import open_bytes
from trainer.data.readers.cells import mark_as_json
from trainer.data.readers.json_records import parse_json_cell
from trainer.data.readers.part import LocatedCells, Part, locate_rows
from trainer.errors import UserError

Converter = Callable[[Any], Any]
ROWS_AT_ONCE = 2048
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_class_names(schema: Any) -> dict[str, list[str]]:
    """By column. The datasets library stores the names behind a ClassLabel's integers with the schema."""
    features = {}
    with contextlib.suppress(LookupError, ValueError, TypeError, RecursionError):
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    found = {}
    for column, feature in features.items():
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature["names"] and isinstance(feature["names"], list):
                found[column] = [str(name) for name in feature["names"]]
    return found


def _convert(converter: Converter | None, value: Any) -> Any:
    return value if converter is None or value is None else converter(value)


def _build_converter(kind: Any, of_json: Converter, where: str, depth: int) -> Converter | None:
    """None for a type whose Python values already are what they mean."""
    import pyarrow

    if depth > limits.JSON_DEPTH:
        raise limits.too_deep(where)
    if getattr(kind, "extension_name", None) == "arrow.json":
        return of_json
    if pyarrow.types.is_map(kind):  # Its Python value is a list of pairs.
        of_item = _build_converter(kind.item_type, of_json, where, depth + 1)
        return lambda pairs: {key: _convert(of_item, item) for key, item in dict(pairs).items()}
    if pyarrow.types.is_struct(kind):
        fields = {field.name: _build_converter(field.type, of_json, where, depth + 1) for field in kind}
        if any(fields.values()):
            return lambda record: {key: _convert(fields.get(key), item) for key, item in record.items()}
    elif pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        of_entry = _build_converter(kind.value_type, of_json, where, depth + 1)
        if of_entry:
            return lambda entries: [_convert(of_entry, entry) for entry in entries]
    return None


def row_converter(schema: Any, of_json: Converter, where: str) -> Callable[[Any], Any]:
    """A function of a row's cells, which passes each value of the type Json, at any depth, to `of_json`."""
    converters = [_build_converter(kind, of_json, where, 1) for kind in schema.types]
    if not any(converters):
        return lambda cells: cells
    return lambda cells: tuple(map(_convert, converters, cells))


def _slices(batch: Any) -> Iterator[Any]:
    """Pieces whose Python values fit in memory. A batch may hold a whole file."""
    for start in range(0, batch.num_rows, ROWS_AT_ONCE):
        piece = batch.slice(start, ROWS_AT_ONCE)
        if piece.nbytes <= limits.RECORD_BYTES:
            yield piece
        else:
            yield from (piece.slice(row, 1) for row in range(piece.num_rows))


def iterate_rows(schema: Any, batches: Iterable[Any], name: str) -> Iterator[tuple[Any, ...]]:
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
    """An Arrow IPC file or stream, as the datasets library's `save_to_disk` writes it."""

    description = "Arrow"
    fills_with_nulls = True

    def __init__(self, file: Path) -> None:
        self.name = file.name
        self._file = file
        with self._open() as (schema, _):
            self.columns = schema.names
            self.class_names = read_class_names(schema)

    def _damaged(self, cause: object) -> UserError:
        return UserError(f"{self._file} is a damaged or cut-off Arrow file ({cause}). Save it again.")

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Iterable[Any]]]:
        import pyarrow.ipc  # Slow to import, and most jobs read no Arrow.

        with open_bytes(self._file) as stream:
            try:
                if stream.peek(6).startswith(b"ARROW1"):
                    reader = pyarrow.ipc.open_file(stream)
                    batches: Iterable[Any] = map(reader.get_batch, range(reader.num_record_batches))
                else:
                    reader = pyarrow.ipc.open_stream(stream)
                    batches = self._to_the_end(reader, stream)
                yield reader.schema, map(_validate, batches)
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
                raise self._damaged(error) from error

    def _to_the_end(self, batches: Iterable[Any], stream: Any) -> Iterator[Any]:
        """pyarrow takes a stream that is cut between two batches for a whole one."""
        yield from batches
        stream.seek(stream.tell() - len(_END_OF_STREAM))
        if stream.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
            raise self._damaged("it lacks its end")

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[LocatedCells]:
        with self._open() as (schema, batches):
            yield from locate_rows(iterate_rows(schema, batches, self.name), self.name)


def _validate(batch: Any) -> Any:
    batch.validate(full=True)  # Without this, damaged offsets would read memory outside the buffer.
    return batch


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


class Parquet(Arrow):
    """pyarrow reads a Parquet file as Arrow batches too, so only opening it differs."""

    description = "Parquet"
    _batch_size = 0  # until the file is first opened

    def _check_sizes(self, groups: list[Any]) -> None:
        """Uses the sizes in the metadata, since pyarrow decompresses a whole page however large it is."""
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
    def _open(self) -> Iterator[tuple[Any, Iterable[Any]]]:
        import pyarrow.parquet  # Slow to import, and most jobs read no Parquet.

        with open_bytes(self._file) as stream:
            try:
                parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                if not self._batch_size:
                    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
                    self._check_sizes(groups)
                    self._batch_size = min(map(self._safe_batch_size, groups), default=1)
                yield parquet.schema_arrow, parquet.iter_batches(self._batch_size, use_threads=False)
            except (pyarrow.ArrowException, ValueError, OverflowError, MemoryError) as error:
                raise UserError(f"{self._file} is a damaged or cut-off Parquet file ({error}).") from error
