"""Records, DataFrames, Arrow tables and Datasets, written to a temporary file and read like any other.

The file's first line describes the table, and each further line is a row, all as JSON. Equal rows give
equal bytes, whatever held them. A run's checkpoints store the digest of those bytes, so if the format
changed, stored runs would not resume.
"""

import contextlib
import datetime
import decimal
import functools
import io
import json
import math
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any

import numpy as np

from trainer import storage
from trainer.data import limits
from trainer.data.files import sources
from trainer.data.files.streams import IN_MEMORY_KEY
from trainer.data.readers.arrow import ROWS_AT_ONCE, iterate_rows, read_class_names, row_converter
from trainer.data.readers.cells import mark_as_json, short_repr, without_nulls
from trainer.data.readers.part import LocatedCells, Part, locate_rows
from trainer.errors import UserError
from trainer.storage.scratch import scratch_folder

_KINDS = "a list of records or of strings, a DataFrame, an Arrow table or a datasets Dataset"
_STORED_AS_TEXT = datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID | Path
open_tables: ContextVar[Mapping[str, Part]] = ContextVar("open_tables", default=MappingProxyType({}))


@dataclass(frozen=True)
class Rows:
    columns: list[Any]
    values: Iterable[Sequence[Any]]
    class_names: dict[str, list[str]] = field(default_factory=dict)


def _is_instance(value: Any, module: str, *names: str) -> bool:
    """Avoids importing the library: if it is not imported yet, no such object can exist."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _read_frame(frame: Any) -> Rows:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    chunks = (frame.iloc[start : start + ROWS_AT_ONCE] for start in range(0, len(frame), ROWS_AT_ONCE))
    filled = (chunk.astype(object).where(chunk.notna(), None) for chunk in chunks)
    rows = (row for chunk in filled for row in chunk.itertuples(index=False, name=None))
    return Rows(list(frame.columns), rows)


def _read_typed_rows(schema: Any, rows: Iterable[Sequence[Any]]) -> Rows:
    return Rows(schema.names, (list(map(without_nulls, row)) for row in rows), read_class_names(schema))


def _read_stream(stream: Any, name: str) -> Rows:
    """Reads an IterableDataset as Python values, since its Arrow format adds keys to Json cells."""
    schema = stream.features.arrow_schema
    convert = row_converter(schema, mark_as_json, name)
    records = stream.with_format(None)
    return _read_typed_rows(schema, (convert(list(map(record.get, schema.names))) for record in records))


def _read_columns(columns: Mapping[str, Any], name: str) -> Rows:
    are_lists = all(
        hasattr(each, "__len__") and not isinstance(each, str | Mapping) for each in columns.values()
    )
    if _is_instance(columns, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise UserError(f"{name} is a DatasetDict. Give one of its splits: {', '.join(columns)}.")
    if not are_lists or len({len(each) for each in columns.values()}) > 1:
        raise UserError(f"{name} is a dict, but not of lists of one length. Put a single record in a list.")
    return Rows(list(columns), zip(*columns.values(), strict=True))


def _kind_of(item: Any) -> type:
    return next((kind for kind in (Mapping, tuple) if isinstance(item, kind)), str)


def _read_items(items: list[Any], name: str, text_column: Any) -> Rows:
    """A tuple is a row with no column names. Anything else but a record is a row's one text."""
    first = items[0] if items else {}
    kind = _kind_of(first)
    for number, item in enumerate(items, 1):
        if _kind_of(item) is not kind or (kind is tuple and len(item) != len(first)):
            limits.check_record_size(item, f"{name} row {number}")
            raise UserError(
                f"{name} row {number} is {short_repr(item)}. Give rows of one kind: records or strings."
            )
    if kind is Mapping:
        columns = list(dict.fromkeys(key for record in items for key in record))
        return Rows(columns, (list(map(record.get, columns)) for record in items))
    if kind is tuple:
        return Rows(list(getattr(first, "_fields", range(len(first)))), items)
    return Rows([text_column if isinstance(text_column, str) else "text"], ([item] for item in items))


def rows_of(source: Any, name: str, text_column: Any = None) -> Rows:
    """`name` is for messages. Bare strings become the column `text_column`."""
    if _is_instance(source, "pandas", "DataFrame"):
        return _read_frame(source)
    if _is_instance(source, "datasets", "Dataset") and source.format["type"] != "custom":
        schema = source.features.arrow_schema
        batches = source.with_format("arrow").iter(ROWS_AT_ONCE)
        return _read_typed_rows(schema, iterate_rows(schema, batches, name))
    if _is_instance(source, "datasets", "IterableDataset"):
        if source.features:
            return _read_stream(source, name)
        source = source.with_format(None)
    if _is_instance(source, "pyarrow", "Table"):
        batches = source.to_batches(ROWS_AT_ONCE)
        return _read_typed_rows(source.schema, iterate_rows(source.schema, batches, name))
    if isinstance(source, Mapping):
        return _read_columns(source, name)
    # A set has no order, so the job would not be the same twice.
    if isinstance(source, str | bytes | set | frozenset) or not isinstance(source, Iterable):
        raise UserError(f"{name} is {short_repr(source)}, but must be {_KINDS}.")
    return _read_items(list(source), name, text_column)


def _to_json_value(cell: Any) -> Any:
    if isinstance(cell, np.floating):
        cell = float(str(cell))  # float32's 4.2 stays 4.2
    if isinstance(cell, float) and math.isnan(cell):
        return None
    if isinstance(cell, str | int | float | None):
        return cell
    if any(cell is getattr(sys.modules.get("pandas"), name, None) for name in ("NA", "NaT")):
        return None
    if isinstance(cell, Mapping):
        return {str(key): _to_json_value(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_to_json_value, cell))
    if isinstance(cell, _STORED_AS_TEXT):
        return str(cell)
    if hasattr(cell, "tolist"):  # NumPy's values and arrays, and tensors
        return _to_json_value(cell.tolist())
    if isinstance(cell, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return cell.decode()
    return {"a Python object": type(cell).__name__}  # such as an image: refused only if its column is used


def _encode_line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False)
    # Half an emoji becomes U+FFFD, as in a JSON file.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode() + b"\n"


def _encode_rows(rows: Rows, name: str) -> Iterator[bytes]:
    if len(rows.columns) > limits.COLUMNS:
        raise limits.too_wide(name)
    has_header = rows.columns != list(range(len(rows.columns)))
    header = {
        "columns": list(map(str, rows.columns)),
        "has_header": has_header,
        "class_names": rows.class_names,
    }
    yield _encode_line({IN_MEMORY_KEY: 1} | header)
    for number, row in enumerate(rows.values, 1):
        limits.check_record_size(row, f"{name} row {number}")
        yield _encode_line(list(map(_to_json_value, row)))


@contextlib.contextmanager
def as_files(tables: Mapping[str, Rows]) -> Iterator[None]:
    """Within the block, each name is a path to its rows."""
    with contextlib.ExitStack() as stack:
        files = {}
        for name, rows in tables.items():
            files[name] = stack.enter_context(scratch_folder()) / name.replace("/", "_")
            with storage.annotate_disk_errors(str(files[name])), files[name].open("wb") as file:
                file.writelines(_encode_rows(rows, name))
        stack.callback(sources.in_memory_files.reset, sources.in_memory_files.set(files))
        yield


@contextlib.contextmanager
def as_tables(tables: Mapping[str, Rows]) -> Iterator[None]:
    """Like `as_files`, for rows that are only opened as a table. A file takes longer than a prediction."""
    readers = {}
    for name, rows in tables.items():
        readers[name] = InMemoryReader(
            name, functools.partial(io.BytesIO, b"".join(_encode_rows(rows, name)))
        )
    token = open_tables.set(readers)
    try:
        yield
    finally:
        open_tables.reset(token)


class InMemoryReader(Part):
    description = "in memory"

    def __init__(self, name: str, open_lines: Callable[[], IO[bytes]]) -> None:
        self.name = name
        self._open_lines = open_lines
        with open_lines() as lines:
            header = json.loads(next(lines))
        self.columns = header["columns"]
        self.has_header = header["has_header"]
        self.class_names = header["class_names"]

    @classmethod
    def of_file(cls, file: Path) -> "InMemoryReader":
        return cls(file.name, lambda: file.open("rb"))

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[LocatedCells]:
        with self._open_lines() as lines:
            next(lines)
            yield from locate_rows(map(json.loads, lines), self.name)
