"""A table behind a user's path, whatever its format and however many files hold it."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trainer.config import Data
from trainer.data.readers import names
from trainer.data.readers.arrow import Arrow
from trainer.data.readers.cells import Row
from trainer.data.readers.class_folders import ClassFolders
from trainer.data.readers.delimited import Delimited
from trainer.data.readers.dialect import ONE_COLUMN, detect_delimiter
from trainer.data.readers.json_table import JsonTable, is_json
from trainer.data.readers.parquet import Parquet
from trainer.data.readers.part import Part, first_few
from trainer.data.readers.sources import container, locate, source_files
from trainer.data.readers.spooled import Spooled
from trainer.data.readers.text import TextFile
from trainer.data.readers.tfrecord import TFRecord
from trainer.data.readers.workbook import Workbook
from trainer.errors import UserError

_READERS: dict[str, Callable[[Path], Part]] = {
    "parquet": Parquet,
    "arrow": Arrow,
    "tfrecord": TFRecord,
    "spooled": Spooled,
}


class Table:
    def __init__(self, path: str, parts: Sequence[Part], data: Data) -> None:
        self.path = path
        self.parts = parts
        self.has_header = parts[0].has_header
        self.fills_with_nulls = any(part.fills_with_nulls for part in parts)
        self.skipped: Counter[str] = Counter()
        kinds = "; ".join(dict.fromkeys(part.description for part in parts))
        self.description = kinds if len(parts) == 1 else f"{len(parts)} files: {kinds}"
        self.columns = list(parts[0].columns)
        self._indices = [self._match(part) for part in parts]
        self.class_names: dict[int, list[str]] = {}  # Of ClassLabel columns, by their index.
        for part, indices in zip(parts, self._indices, strict=True):
            for column, stored in part.class_names.items():
                if self.class_names.setdefault(indices[part.columns.index(column)], stored) != stored:
                    raise UserError(
                        f'{part.name} names the classes of "{column}" unlike the files before it.'
                    )

    def _match(self, part: Part) -> list[int]:
        """The table's index for each of a shard's columns. New ones are added."""
        first = self.parts[0]
        indices = list(range(len(part.columns)))
        fits = len(part.columns) == len(first.columns)
        if part.has_header and first.has_header and part.columns != first.columns:
            free: list[str | None] = [names.fold(name) for name in self.columns]
            for position, name in enumerate(part.columns):
                if names.fold(name) not in free:
                    self.columns.append(name)
                    free.append(names.fold(name))
                indices[position] = free.index(names.fold(name))
                free[indices[position]] = None
            differing = [self.columns[index] for index in set(indices) ^ set(range(len(first.columns)))]
            if isinstance(part, JsonTable | TFRecord):  # It may leave out any key but the text.
                fits = names.ANY_TEXT.isdisjoint(map(names.key, differing))
            else:
                fits = all(map(names.is_identifier, differing))
        if not fits:
            raise UserError(
                f"{part.name} has the columns {part.columns}, but {first.name} has {first.columns}. "
                f"Give all files the same columns, or narrow the pattern {self.path}."
            )
        return indices

    def rows(self, keep_blank: bool = False) -> Iterator[Row]:
        """The data rows. Blank ones are counted in `skipped`, unless they are kept."""
        skipped: Counter[str] = Counter()
        everywhere = list(range(len(self.columns)))
        place = 0
        for part, indices in zip(self.parts, self._indices, strict=True):
            for values, where in part.rows(skipped):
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

    def sample(self) -> list[Row]:
        """The first rows, to infer columns from."""
        return self._sample

    @functools.cached_property
    def _sample(self) -> list[Row]:
        return first_few(self.rows(), lambda row: 1 + sum(len(v) for v in row.values if isinstance(v, str)))


def open_part(file: Path, data: Data) -> Part | None:
    """The reader that a file's content calls for. None when it holds nothing."""
    kind = container(file)
    if kind == "xlsx":
        return Workbook(file, data)
    if kind != "text":
        return _READERS[kind](file)
    text = TextFile(file, data)
    if is_json(text):
        return part if (part := JsonTable(text)).columns else None
    return Delimited(text, data) if text.head else None


def open_table(path: str, data: Data) -> Table:
    files = source_files(path)
    folder, *others = locate(path)
    if not others and folder.is_dir() and any(file.parent != folder for file in files):
        parts: list[Part] = [ClassFolders(folder, files, data)]
    else:
        parts = [part for file in files if (part := open_part(file, data))]
    if not parts or not (table := Table(path, parts, data)).sample():
        raise UserError(f"{path} holds no rows of data. Save or export it again.")
    return table


def holds_records(path: str, data: Data) -> bool:
    """Whether the content is a table or JSON, rather than running prose."""
    file = next(file for file in source_files(path) if file.stat().st_size)
    if container(file) != "text" or (text := TextFile(file, data)).named_as_table or is_json(text):
        return True
    # The setting may be meant for another of the job's files, so it counts only where it fits.
    if data.delimiter and not any(data.delimiter in line for line in text.head[:1]):
        data = dataclasses.replace(data, delimiter=None)
    return detect_delimiter(text, data).delimiter != ONE_COLUMN
