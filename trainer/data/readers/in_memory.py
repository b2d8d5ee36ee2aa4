"""Records, DataFrames, Arrow tables and Datasets, written to a temporary file and read like any other.

The file's first line describes the table, and each further line is a row, all as JSON. Equal rows give
equal bytes, whatever held them. A run's checkpoints store the digest of those bytes, so if the format
changed, stored runs would not resume.
"""

import contextlib
import datetime
import decimal
import json
import math
import sys
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trainer import storage
from trainer.data import limits
from trainer.data.files import sources
from trainer.data.files.streams import SPOOLED_KEY
from trainer.data.readers.arrow.column_types import class_names_in, row_converter
from trainer.data.readers.arrow.ipc import ROWS_AT_ONCE, rows_in
from trainer.data.readers.cells import mark_as_json, shorten, without_nulls
from trainer.data.readers.part import Located, Part, located
from trainer.errors import UserError
from trainer.storage.scratch import scratch_folder

_KINDS = "a list of records or of strings, a DataFrame, an Arrow table or a datasets Dataset"


@dataclass(frozen=True)
class Rows:
    columns: list[Any]
    values: Iterable[Sequence[Any]]
    class_names: dict[str, list[str]] = field(default_factory=dict)


def _is_a(value: Any, module: str, name: str) -> bool:
    """Whoever holds such an object has imported its library, so we need not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _of_frame(frame: Any) -> Rows:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    chunks = (frame.iloc[start : start + ROWS_AT_ONCE] for start in range(0, len(frame), ROWS_AT_ONCE))
    filled = (chunk.astype(object).where(chunk.notna(), None) for chunk in chunks)
    return Rows(
        list(frame.columns), (row for chunk in filled for row in chunk.itertuples(index=False, name=None))
    )


def _of_typed_rows(schema: Any, rows: Iterable[Sequence[Any]]) -> Rows:
    return Rows(schema.names, (list(map(without_nulls, row)) for row in rows), class_names_in(schema))


def _of_stream(stream: Any, name: str) -> Rows:
    """Asked for Arrow, a stream would add keys to its Json values. So it decodes them itself."""
    schema = stream.features.arrow_schema
    convert = row_converter(schema, mark_as_json, name)
    records = stream.with_format(None)
    return _of_typed_rows(schema, (convert(list(map(record.get, schema.names))) for record in records))


def _of_columns(columns: Mapping[str, Any], name: str) -> Rows:
    are_lists = all(
        hasattr(each, "__len__") and not isinstance(each, str | Mapping) for each in columns.values()
    )
    if _is_a(columns, "datasets", "DatasetDict") or _is_a(columns, "datasets", "IterableDatasetDict"):
        raise UserError(f"{name} is a DatasetDict. Give one of its splits: {', '.join(columns)}.")
    if not are_lists or len({len(each) for each in columns.values()}) > 1:
        raise UserError(f"{name} is a dict, but not of lists of one length. Put a single record in a list.")
    return Rows(list(columns), zip(*columns.values(), strict=True))


def _kind_of(item: Any) -> type:
    return next((kind for kind in (Mapping, tuple) if isinstance(item, kind)), str)


def _of_items(items: list[Any], name: str, text_column: Any) -> Rows:
    """A tuple is a row with no column names. Anything else but a record is a row's one text."""
    first = items[0] if items else {}
    kind = _kind_of(first)
    for number, item in enumerate(items, 1):
        if _kind_of(item) is not kind or (kind is tuple and len(item) != len(first)):
            limits.check_record_size(item, f"{name} row {number}")
            raise UserError(
                f"{name} row {number} is {shorten(item)}. Give rows of one kind: records or strings."
            )
    if kind is Mapping:
        columns = list(dict.fromkeys(key for record in items for key in record))
        return Rows(columns, (list(map(record.get, columns)) for record in items))
    if kind is tuple:
        return Rows(list(getattr(first, "_fields", range(len(first)))), items)
    return Rows([text_column if isinstance(text_column, str) else "text"], ([item] for item in items))


def rows_of(held: Any, name: str, text_column: Any = None) -> Rows:
    """`name` is for messages. Bare strings become the column `text_column`."""
    if _is_a(held, "pandas", "DataFrame"):
        return _of_frame(held)
    if _is_a(held, "datasets", "Dataset") and held.format["type"] != "custom":
        schema = held.features.arrow_schema
        return _of_typed_rows(schema, rows_in(schema, held.with_format("arrow").iter(ROWS_AT_ONCE), name))
    if _is_a(held, "datasets", "IterableDataset"):
        if held.features:
            return _of_stream(held, name)
        held = held.with_format(None)
    if _is_a(held, "pyarrow", "Table"):
        return _of_typed_rows(held.schema, rows_in(held.schema, held.to_batches(ROWS_AT_ONCE), name))
    if isinstance(held, Mapping):
        return _of_columns(held, name)
    # A set has no order, so the job would not be the same twice.
    if isinstance(held, str | bytes | set | frozenset) or not isinstance(held, Iterable):
        raise UserError(f"{name} is {shorten(held)}, but must be {_KINDS}.")
    return _of_items(list(held), name, text_column)


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.floating):
        cell = float(str(cell))  # float32's 4.2 stays 4.2
    if isinstance(cell, float) and math.isnan(cell):
        return None
    if isinstance(cell, str | int | float | None):
        return cell
    if any(cell is getattr(sys.modules.get("pandas"), name, None) for name in ("NA", "NaT")):
        return None
    if isinstance(cell, Mapping):
        return {str(key): _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(
        cell, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID | Path
    ):
        return str(cell)
    if hasattr(cell, "tolist"):  # NumPy's values and arrays, and tensors
        return _plain(cell.tolist())
    if isinstance(cell, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return cell.decode()
    return {"a Python object": type(cell).__name__}  # such as an image: refused only if its column is used


def _line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False)
    # Half an emoji becomes U+FFFD, as in a JSON file.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode() + b"\n"


def _write(rows: Rows, name: str, file: Path) -> None:
    if len(rows.columns) > limits.COLUMNS:
        raise limits.too_wide(name)
    has_header = rows.columns != list(range(len(rows.columns)))
    header = {
        "columns": list(map(str, rows.columns)),
        "has_header": has_header,
        "class_names": rows.class_names,
    }
    with storage.naming(str(file)), file.open("wb") as lines:
        lines.write(_line({SPOOLED_KEY: 1} | header))
        for number, row in enumerate(rows.values, 1):
            limits.check_record_size(row, f"{name} row {number}")
            lines.write(_line(list(map(_plain, row))))


@contextlib.contextmanager
def as_files(tables: Mapping[str, Rows]) -> Iterator[None]:
    """Within the block, each name is a path to its rows."""
    with contextlib.ExitStack() as stack:
        files = {}
        for name, rows in tables.items():
            files[name] = stack.enter_context(scratch_folder()) / name.replace("/", "_")
            _write(rows, name, files[name])
        stack.callback(sources.stand_ins.reset, sources.stand_ins.set(files))
        yield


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
