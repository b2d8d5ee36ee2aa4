"""A table's columns: what they hold, finding them by name or index, and naming them in messages."""

import json
import re
import statistics
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from trainer.data import column_names
from trainer.data.readers.cells import NO_YES_PAIRS, as_text, is_categorical, is_numeric, short_repr
from trainer.data.readers.table import Table
from trainer.errors import UserError, suggestion

_YES_OR_NO = [set(pair) for pair in (*NO_YES_PAIRS, ("n", "y"))]
_FIRST_UNSPACED = 0xE00  # Thai; Chinese and Japanese come later
_CODE = re.compile(r"\d|://|\w@\w")  # a serial number, a date, a link or an address


class Column:
    """A column, with guesses about its content that are based on the table's first rows."""

    def __init__(self, table: Table, index: int) -> None:
        self.table = table
        self.index = index
        self.name = table.columns[index]
        self.key = column_names.key(self.name)
        self.title = f'"{self.name}"' if table.has_header and self.name else f"column {index}"

    @cached_property
    def cells(self) -> list[Any]:
        return [row.values[self.index] for row in self.table.sample]

    @cached_property
    def values(self) -> list[str]:
        """The cells that are not empty."""
        return [text for cell in self.cells if (text := as_text(cell).strip())]

    @cached_property
    def nested(self) -> bool:
        return any(isinstance(cell, list | dict) for cell in self.cells)

    @cached_property
    def mean_words(self) -> float:
        return statistics.fmean(len(value.split()) for value in self.values or [""])

    @cached_property
    def numeric(self) -> bool:
        return is_numeric(self.values)

    @cached_property
    def categorical(self) -> bool:
        return is_categorical(self.values)

    @cached_property
    def wordy(self) -> bool:
        """Several words a cell, with spaces between them or in a script that has none."""
        unspaced = (sum(ord(char) >= _FIRST_UNSPACED for char in value[:50]) for value in self.values or [""])
        return self.mean_words >= 1.8 or statistics.fmean(unspaced) >= 5

    @cached_property
    def phrases(self) -> bool:
        """Wordy, and neither lists nor times such as `2024-05-01 10:00`."""
        with_letters = sum(any(map(str.isalpha, value)) for value in self.values)
        return self.wordy and not self.nested and with_letters * 2 > len(self.values)

    @property
    def sentences(self) -> bool:
        return self.phrases and not self.categorical

    @property
    def codes(self) -> bool:
        coded = sum(_CODE.search(value) is not None for value in self.values)
        return not self.phrases and coded >= len(self.values) * 0.9

    @property
    def yes_or_no(self) -> bool:
        return {value.lower() for value in self.values} in _YES_OR_NO

    @cached_property
    def is_id(self) -> bool:
        """An index or an id by its name or its numbers. An empty column counts as one."""
        if self.table.has_header and self.key and column_names.is_identifier(self.name):
            return True
        if any(self.key in tier for tier in column_names.LABEL + column_names.TEXT):
            return False
        if len(self.values) < 2 or not all(value.isdecimal() and len(value) < 20 for value in self.values):
            return not self.values
        count = len(self.values)
        unique = len(set(self.values)) == count
        if not self.name:
            return unique
        numbers = list(map(int, self.values))
        counts_up = numbers == list(range(numbers[0], numbers[0] + count))
        if self.index == 0 and len(self.table.columns) > 2:
            return counts_up or (unique and count > 20)
        return counts_up and count > 5


def list_columns(table: Table) -> list[Column]:
    return [Column(table, index) for index in range(len(table.columns))]


def find_named(columns: list[Column], keys: Iterable[str]) -> list[Column]:
    """The columns that have one of these names, in the order of the names."""
    return [column for key in keys for column in columns if column.key == key]


def find_first_named(columns: list[Column], keys: Iterable[str]) -> Column | None:
    return next(iter(find_named(columns, keys)), None)


def find_best_named(columns: list[Column], tiers: column_names.Tiers) -> list[Column]:
    """The columns of the first tier of names that matches any."""
    for tier in tiers:
        if found := [column for column in columns if column.key in tier]:
            return found
    return []


def describe_sample(table: Table) -> str:
    first = table.sample[0].values
    shown = [f"{column.title} ({short_repr(first[column.index])})" for column in list_columns(table)[:30]]
    return f"Its columns are: {', '.join(shown)}{', ...' if len(first) > 30 else ''}."


def describe_roles(table: Table, roles: Mapping[str, list[Column]], other_role: str = "not used") -> str:
    """For the summary, as in `text: "review"; label: "stars"; not used: "id"`."""
    titles = {role: ", ".join(column.title for column in columns) for role, columns in roles.items()}
    used = {column.index for columns in roles.values() for column in columns}
    others = [column.title for column in list_columns(table) if column.index not in used]
    more = f" and {len(others) - 30:,} more" if len(others) > 30 else ""
    titles[other_role] = ", ".join(others[:30]) + more
    return "; ".join(f"{role}: {joined}" for role, joined in titles.items() if joined)


def describe_columns(table: Table, **indices: int | None) -> str:
    """Like `describe_roles`, where each role has one column or none."""
    roles = {role: [Column(table, index)] for role, index in indices.items() if index is not None}
    return describe_roles(table, roles)


def match_columns(columns: list[Column], wanted: str | int | None) -> list[Column]:
    """Those of a table's columns that a setting could mean, by name or by index from 0."""
    if isinstance(wanted, str):
        for form in (str, column_names.fold, column_names.key):
            found = [column for column in columns if form(column.name) == form(wanted)]
            if found and (form(wanted) or form is str):
                return found
        wanted = int(wanted) if wanted.strip().isdecimal() else None
    return [column for column in columns if column.index == wanted]


def find_column(columns: list[Column], wanted: str | int, parameter: str) -> Column:
    """The one of a table's columns that a setting names. Case and stray spaces are ignored."""
    table = columns[0].table
    found = match_columns(columns, wanted)
    if len(found) == 1:
        return found[0]
    if found:
        remedy = f"has several of that name. Use an index: one of {[column.index for column in found]}."
    elif isinstance(wanted, int):
        remedy = f"has no such column. Indices run from 0 to {len(columns) - 1}."
    elif table.has_header:
        remedy = f"has no such column. {suggestion(wanted, table.columns)}"
    else:
        remedy = "has no such column. It was read with no header: use an index, or set Data.header=True."
    given = json.dumps(wanted, ensure_ascii=False)
    raise UserError(f"{parameter} is {given}, but {table.path} {remedy} {describe_sample(table)}")


def find_optional_column(table: Table, wanted: Any, parameter: str, tiers: column_names.Tiers) -> int | None:
    """The index of the column that a setting names, or else of the one with the likeliest usual name."""
    if wanted is not None:
        return find_column(list_columns(table), wanted, parameter).index
    found = find_best_named(list_columns(table), tiers)
    if len(found) > 1:
        raise UserError(f"{table.path}: set {parameter} to {' or '.join(column.name for column in found)}.")
    return found[0].index if found else None


def find_required_column(table: Table, wanted: Any, parameter: str, tiers: column_names.Tiers) -> int:
    if (index := find_optional_column(table, wanted, parameter, tiers)) is None:
        raise UserError(
            f'{table.path} has no "{min(tiers[0])}" column. Set {parameter}. {describe_sample(table)}'
        )
    return index
