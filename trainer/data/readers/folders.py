"""Data whose folders' names are a column.

Either each class has a folder with a text in each file, or Spark, pandas or DuckDB has partitioned a table
into folders named key=value.
"""

import re
import urllib.parse
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.config import Data
from trainer.data import limits
from trainer.data.files.sources import Source
from trainer.data.files.splits import is_document
from trainer.data.files.streams import detect_format, extension, has_table_extension
from trainer.data.readers.part import LocatedCells, Part
from trainer.data.readers.text import TextFile
from trainer.errors import UserError

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


def _is_table(source: Source) -> bool:
    return has_table_extension(source.file) or detect_format(source.file) != "text"


def _is_unsorted_text(source: Source) -> bool:
    """A text beside the class folders has no label, but can be predicted."""
    return extension(source.file) == ".txt" and not is_document(source.file)


def are_class_folders(sources: list[Source]) -> bool:
    """Tables are shards instead, if they share one folder or are the partitions of one table."""
    nested = [source for source in sources if source.folders]
    if not nested:
        return False
    share_a_folder = len({source.folders for source in sources}) == 1
    are_partitions = all(set(source.folders) <= set(source.partitions) for source in nested)
    return not ((share_a_folder or are_partitions) and all(map(_is_table, nested)))


class ClassFolders(Part):
    def __init__(self, name: str, sources: list[Source], data: Data) -> None:
        self.name = name
        self.columns = ["text", "label"]
        classes = {source.folders for source in sources if source.folders}
        self.description = f"a folder for each of {len(classes)} classes"
        self._sources = sources
        self._data = data

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[LocatedCells]:
        for source in self._sources:
            where = "/".join([self.name, *source.folders, source.file.name])
            if not source.folders and not (keep_all and _is_unsorted_text(source)):
                skipped["files outside the class folders"] += 1
                continue
            if len(source.folders) > 1 or _is_table(source):
                remedy = "Name the folder that holds the classes, or name tables with a pattern."
                raise UserError(f"{where} is not a plain text directly inside a class's folder. {remedy}")
            text = TextFile(source.file, self._data, where).start(limits.RECORD_CHARACTERS + 1)
            if len(text) > limits.RECORD_CHARACTERS:
                raise limits.too_long(where)
            if text.strip():
                yield [text.rstrip("\n"), next(iter(source.folders), None)], where
            elif keep_all:
                yield None, where
            else:
                skipped["empty files"] += 1


def parse_keys(partitions: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
    """Each file's keys, from the names of its folders. A key whose values are all integers is read as one."""
    keys: list[dict[str, Any]] = []
    for folders in partitions:
        pairs = (map(urllib.parse.unquote, folder.split("=", 1)) for folder in folders)
        keys.append({key: None if value == _NULL else value for key, value in pairs})
    for name in {name for each in keys for name in each}:
        filled = [each for each in keys if each.get(name) is not None]
        if all(_INTEGER.fullmatch(each[name]) for each in filled):
            for each in filled:
                each[name] = int(each[name])
    return keys


class Partition(Part):
    """One file of a partitioned table, with its keys as further columns."""

    def __init__(self, part: Part, folders: Sequence[str], keys: dict[str, Any]) -> None:
        self._part = part
        self._keys = {key: value for key, value in keys.items() if key not in part.columns}
        self.name = "/".join([*folders, part.name])
        self.columns = [*part.columns, *self._keys]
        self.description = f"{part.description}, partitioned by {', '.join(keys)}"
        self.has_header = part.has_header
        self.decimal_commas = part.decimal_commas
        self.fills_with_nulls = part.fills_with_nulls
        self.may_omit_columns = part.may_omit_columns
        self.class_names = part.class_names

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[LocatedCells]:
        for values, where in self._part.rows(skipped, keep_all):
            cells = None if values is None else [*values, *self._keys.values()]
            yield cells, self.name + where.removeprefix(self._part.name)
