"""A table behind a user's path, whatever its format and however many files hold it."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trainer.config import Data
from trainer.data import column_names
from trainer.data.files.sources import list_sources, source_files
from trainer.data.files.streams import detect_format
from trainer.data.readers.arrow import Arrow, Parquet
from trainer.data.readers.cells import Row
from trainer.data.readers.csv.delimited import Delimited
from trainer.data.readers.csv.dialect import (
    ONE_COLUMN,
    detect_delimiter,
    fits_given_delimiter,
    parse_delimiter,
)
from trainer.data.readers.folders import ClassFolders, Partition, are_class_folders, parse_keys
from trainer.data.readers.in_memory import InMemoryReader, open_tables
from trainer.data.readers.json_records import JsonTable, is_json
from trainer.data.readers.part import Part, take_head
from trainer.data.readers.text import TextFile
from trainer.data.readers.tfrecord import TFRecord
from trainer.data.readers.xlsx import Workbook
from trainer.errors import UserError

_READERS: dict[str, Callable[[Path], Part]] = {
    "parquet": Parquet,
    "arrow": Arrow,
    "tfrecord": TFRecord,
    "in_memory": InMemoryReader.of_file,
}


class Table:
    def __init__(self, path: str, parts: Sequence[Part]) -> None:
        self.path = path
        self.parts = parts
        self.has_header = parts[0].has_header
        self.fills_with_nulls = any(part.fills_with_nulls for part in parts)
        self.skipped: Counter[str] = Counter()
        kinds = "; ".join(dict.fromkeys(part.description for part in parts))
        self.description = kinds if len(parts) == 1 else f"{len(parts)} files: {kinds}"
        self.columns = list(parts[0].columns)
        self._indices = [self._align_columns(part) for part in parts]
        self.class_names: dict[int, list[str]] = {}  # Of ClassLabel columns, by their index.
        for part, indices in zip(parts, self._indices, strict=True):
            for column, index in zip(part.columns, indices, strict=True):
                stored = part.class_names.get(column)
                if stored and self.class_names.setdefault(index, stored) != stored:
                    raise UserError(
                        f'{part.name} names the classes of "{column}" unlike the files before it.'
                    )

    def _align_columns(self, part: Part) -> list[int]:
        """The table's index for each of a shard's columns. New ones are added."""
        first = self.parts[0]
        indices = list(range(len(part.columns)))
        fits = len(part.columns) == len(first.columns)
        if part.has_header and first.has_header and part.columns != first.columns:
            free: list[str | None] = [column_names.fold(name) for name in self.columns]
            for position, name in enumerate(part.columns):
                if column_names.fold(name) not in free:
                    self.columns.append(name)
                    free.append(column_names.fold(name))
                indices[position] = free.index(column_names.fold(name))
                free[indices[position]] = None
            differing = [self.columns[index] for index in set(indices) ^ set(range(len(first.columns)))]
            if part.may_omit_columns:  # It may leave out any key but the text.
                fits = column_names.ANY_TEXT.isdisjoint(map(column_names.key, differing))
            else:
                fits = all(map(column_names.is_identifier, differing))
        if not fits:
            raise UserError(
                f"{part.name} has the columns {part.columns}, but {first.name} has {first.columns}. "
                f"Give all files the same columns, or narrow the pattern {self.path}."
            )
        return indices

    def rows(self, keep_blank: bool = False) -> Iterator[Row]:
        """The data rows. Those that are no examples are counted in `skipped`.

        Predictions need `keep_blank`. It keeps blank rows, and those that look like a header or a total too.
        """
        skipped: Counter[str] = Counter()
        everywhere = list(range(len(self.columns)))
        place = 0
        for part, indices in zip(self.parts, self._indices, strict=True):
            for values, where in part.rows(skipped, keep_blank):
                place += 1
                if values is not None:
                    if indices != everywhere:
                        values = list(map(dict(zip(indices, values, strict=True)).get, everywhere))
                    yield Row(values, where, place, False, part.decimal_commas)
                elif keep_blank:
                    yield Row([None] * len(self.columns), where, place, blank=True)
                else:
                    skipped["empty rows"] += 1
        self.skipped = skipped

    @functools.cached_property
    def sample(self) -> list[Row]:
        """The first rows, to infer columns from."""
        return take_head(self.rows(), lambda row: 1 + sum(len(v) for v in row.values if isinstance(v, str)))


def open_part(file: Path, data: Data) -> Part | None:
    """The reader that a file's content calls for. None when it holds nothing."""
    kind = detect_format(file)
    if kind == "xlsx":
        return Workbook(file, data)
    if kind != "text":
        return _READERS[kind](file)
    text = TextFile(file, data)
    if is_json(text, data):
        return part if (part := JsonTable(text)).columns else None
    return Delimited(text, data) if text.head else None


def _open_parts(path: str, data: Data) -> list[Part]:
    if path in open_tables.get():
        return [open_tables.get()[path]]
    sources = list_sources(path)
    parts: list[Part] = []
    if are_class_folders(sources):
        parts.append(ClassFolders(Path(path).name, sources, data))
    else:
        for source, keys in zip(sources, parse_keys([each.partitions for each in sources]), strict=True):
            if part := open_part(source.file, data):
                parts.append(Partition(part, source.partitions, keys) if keys else part)
    return parts


def open_table(path: str, data: Data) -> Table:
    parts = _open_parts(path, data)
    if not parts or not (table := Table(path, parts)).sample:
        raise UserError(f"{path} holds no rows of data. Save or export it again.")
    return table


def holds_records(path: str, data: Data) -> bool:
    """Whether the content is a table or JSON, rather than running prose."""
    if path in open_tables.get():
        return True
    file = next(file for file in source_files(path) if file.stat().st_size)
    if detect_format(file) != "text" or (text := TextFile(file, data)).named_as_table or is_json(text, data):
        return True
    if data.header or any(column_names.is_chosen(line.strip('"'), data) for line in text.head[:1]):
        return True
    if fits_given_delimiter(text, data):
        return bool(data.delimiter)
    # A setting that the first line does not fit may be meant for another of the job's files.
    detected = detect_delimiter(text, dataclasses.replace(data, delimiter=None)).delimiter
    return detected != ONE_COLUMN and (not data.delimiter or detected == parse_delimiter(data.delimiter))
