"""What a column holds, judged by a table's first rows."""

import re
import statistics
from functools import cached_property

from trainer.data import column_names
from trainer.data.readers import Table
from trainer.data.readers.cells import as_text, is_number
from trainer.data.readers.columns import title

_YES_OR_NO = ({"0", "1"}, {"true", "false"}, {"yes", "no"}, {"y", "n"})
_FIRST_UNSPACED = 0xE00  # Thai; Chinese and Japanese come later
_CODE = re.compile(r"\d|://|\w@\w")  # a serial number, a date, a link or an address


class Column:
    def __init__(self, table: Table, index: int) -> None:
        self.table = table
        self.index = index
        self.name = table.columns[index]
        self.key = column_names.key(self.name)
        self.title = title(table, index)

    @cached_property
    def values(self) -> list[str]:
        """The cells that are not empty."""
        return [text for row in self.table.sample() if (text := as_text(row.values[self.index]).strip())]

    @cached_property
    def nested(self) -> bool:
        return any(isinstance(row.values[self.index], list | dict) for row in self.table.sample())

    @cached_property
    def mean_words(self) -> float:
        return statistics.fmean(len(value.split()) for value in self.values or [""])

    @cached_property
    def numeric(self) -> bool:
        return bool(self.values) and sum(map(is_number, self.values)) >= len(self.values) * 0.9

    @cached_property
    def categorical(self) -> bool:
        """Short values that repeat, as labels do."""
        repeats = len(set(self.values)) <= len(self.values) * 0.7
        return repeats and self.mean_words <= 3 and all(len(value) <= 60 for value in self.values)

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
