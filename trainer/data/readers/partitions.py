"""A table that Spark, pandas or DuckDB has partitioned into folders named key=value."""

import re
import urllib.parse
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.data.readers.part import LocatedCells, Part

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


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
    """One file of such a table, with its keys as further columns."""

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
