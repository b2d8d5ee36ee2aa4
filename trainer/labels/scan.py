"""Reads a classification file's labels, and scans them all to find the classes."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.data import column_names, readers
from trainer.data.formats.columns import Columns
from trainer.data.readers.cells import YES_NO_VALUES, is_number, parse_flat_list
from trainer.errors import UserError
from trainer.labels import missing

_WRITTEN_LIST = re.compile(r"""\[\s*((['"]).*\2|[\d, ]*)\s*\]""")
_BRACKETED = re.compile(r"\[([^][]*)\]")
MOST_CLASSES = 100_000
_MOST_WORDS = 64  # more than there are marks for a missing value
_ROWS_UNDER_A_HEADER = 2  # that may give units or descriptions


def _split_labels(cell: Any, separator: str | None) -> list[Any] | None:
    """The labels of a cell that holds several, else None."""
    if isinstance(cell, list):
        return cell
    if isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell.strip()):  # as a data frame saves a list
        # Backslashes stay as typed, since trained models have stored their class names that way.
        return parse_flat_list(cell.replace("\\", "\\\\"))
    return str("" if cell is None else cell).split(separator) if separator else None


def read_number_list(cell: Any, separator: str | None) -> list[float] | None:
    """The items of a cell that lists only numbers, or only true and false. Else None."""
    if isinstance(cell, str) and (written := _BRACKETED.fullmatch(cell.strip())):
        items = re.findall(r"[^\s,;]+", written[1])
    elif isinstance(cell, str) and separator:
        items = cell.split(separator)
    elif isinstance(cell, list):
        items = cell
    else:
        return None
    try:
        return [float({"true": "1", "false": "0"}.get(str(item).lower(), str(item))) for item in items]
    except ValueError:
        return None


def read_labels(
    row: readers.Row, table: readers.Table, columns: Columns, separator: str | None
) -> str | list[str] | None:
    """One label, a list of labels, or None for an empty cell."""
    if len(columns.labels) > 1:
        return [table.columns[index] for index in columns.labels if _is_marked(row, table, index)]
    cell = row.values[columns.labels[0]]
    listed = _split_labels(cell, separator)
    if any(isinstance(item, list | dict) for item in listed or [cell]) and listed != []:
        raise UserError(f"{row.where}: the label is a nested value. Give a name, a number or a list of them.")
    if listed is None:
        return readers.label_of(cell)
    return list(dict.fromkeys(label for item in listed if (label := readers.label_of(item)) is not None))


def _is_marked(row: readers.Row, table: readers.Table, index: int) -> bool:
    mark = (readers.label_of(row.values[index]) or "0").lower()
    if mark not in YES_NO_VALUES:
        raise UserError(
            f"{row.where}: {table.columns[index]!r} is {mark!r}. Each label column must hold 0 or 1."
        )
    return YES_NO_VALUES[mark] == 1


@dataclass
class LabelScan:
    """What the scan found. The defaults are used when a job is planned without data."""

    column: str = "label"
    counts: dict[str, int] = field(default_factory=lambda: {"0": 1, "1": 1})
    rows: int = 2
    pairs: bool | None = None
    lists: bool = False
    fractions: bool = False
    words: list[list[str]] = field(default_factory=list)  # the first labels that are no numbers, and where
    vector: str | None = None  # the first cell and where it is, if cells give a number for each class
    units: list[str] = field(default_factory=list)  # labels of rows that hold units or notes
    # labels that may be either notes or classes, and where
    odd: list[list[str]] = field(default_factory=list)
    class_names: list[str] | None = None  # of a Parquet ClassLabel; `counts` has its integers

    @property
    def word(self) -> str | None:
        """The first label that is no number, and where it is."""
        return next((f"{label!r} at {where}" for label, where in self.words), None)

    def without(self, labels: Collection[str]) -> "LabelScan":
        return replace(
            self,
            counts={label: count for label, count in self.counts.items() if label not in labels},
            words=[found for found in self.words if found[0] not in labels],
            odd=[found for found in self.odd if found[0] not in labels],
            units=[],
        )

    @property
    def well_named(self) -> bool:
        return column_names.key(self.column) in column_names.ANY_LABEL

    @property
    def looks_like_ids(self) -> bool:
        """Whether nearly every row has a different label. With a usual label name, it takes more rows."""
        if self.lists or self.class_names:
            return False
        labelled = sum(self.counts.values())
        if not self.well_named and labelled >= 40 and 2 * len(self.counts) >= labelled:
            return True  # as the ids of users or threads, some of which have a second row
        return labelled >= (10 if self.well_named else 4) and len(self.counts) > 0.9 * labelled


class _Vectors:
    """Tells lists with a number for each class, such as [0.1, 0.9] or [0, 1, 0], from lists of class ids."""

    def __init__(self) -> None:
        self.first: str | None = None
        self.lengths: set[int] = set()
        self.fractions = False
        self.repeats = False
        self.all_from_0_to_1 = True

    def add(self, numbers: list[float], where: str) -> None:
        self.first = self.first or f"{numbers[:8]} at {where}"
        self.lengths.add(len(numbers))
        self.fractions |= any(number % 1 for number in numbers)
        self.repeats |= len(set(numbers)) < len(numbers)
        self.all_from_0_to_1 &= all(0 <= number <= 1 for number in numbers)

    def found(self) -> str | None:
        probabilities = self.fractions and self.all_from_0_to_1
        marks = self.repeats or (self.all_from_0_to_1 and self.lengths != {1})
        by_position = len(self.lengths) == 1 and (self.fractions or marks)
        return self.first if probabilities or by_position else None


def has_text(row: readers.Row, columns: Columns) -> bool:
    indices = [index for index in (columns.text, columns.pair) if index is not None]
    return not all(missing.is_placeholder(readers.text_of(row, index)) for index in indices)


class _UnitRows:
    """Tells the labels of rows that give units or notes from those of examples."""

    def __init__(self) -> None:
        self.textless: dict[str, str] = {}  # labels not yet seen with a text, and where each first is
        self.at_the_top: dict[str, str] = {}

    def add(self, label: str, row: readers.Row, columns: Columns, is_new: bool) -> None:
        if is_new and row.place <= _ROWS_UNDER_A_HEADER:
            self.at_the_top[label] = row.where
        if is_new and not has_text(row, columns):
            self.textless[label] = row.where
        elif label in self.textless and has_text(row, columns):
            del self.textless[label]

    def record_in(self, scan: LabelScan, files: int) -> None:
        """A file has at most one row of units, so a label that occurs more often without text is a class."""
        counts = scan.counts
        rare = [label for label in self.textless if counts[label] <= files]
        others = [label for label in counts if not missing.is_missing_mark(label)]
        words = [label for label in others if not missing.are_numeric([label])]
        among_numbers = len(words) < len(others) and set(words) <= set(rare)
        scan.units = [
            label for label in rare if not is_number(label) and (among_numbers or label in self.at_the_top)
        ]
        odd = {label: self.textless[label] for label in rare if counts[label] == 1}
        if len(words) == 1 and len(others) > 2 and counts[words[0]] == 1 and words[0] in self.at_the_top:
            odd[words[0]] = self.at_the_top[words[0]]
        scan.odd = [[label, where] for label, where in odd.items() if label not in scan.units]


def scan_labels(table: readers.Table, columns: Columns, separator: str | None) -> LabelScan:
    counts: Counter[str] = Counter()
    first = columns.labels[0]
    scan = LabelScan(table.columns[first], counts, rows=0, pairs=columns.pair is not None)
    vectors = _Vectors()
    unit_rows = _UnitRows()
    for row in table.rows():
        given = read_labels(row, table, columns, separator)
        scan.rows += 1
        scan.lists |= isinstance(given, list)
        if numbers := read_number_list(row.values[first], separator):
            vectors.add(numbers, row.where)
        for label in given if isinstance(given, list) else filter(None, [given]):
            is_new = label not in counts
            if is_new and is_number(label):
                scan.fractions |= not label.lstrip("+-").isdecimal()
            elif is_new and len(scan.words) < _MOST_WORDS and len(counts) <= MOST_CLASSES:
                scan.words.append([label, row.where])
            if len(counts) <= MOST_CLASSES or not is_new:
                counts[label] += 1
                unit_rows.add(label, row, columns, is_new)
    scan.counts = dict(counts)
    if len(columns.labels) > 1:
        scan.counts = {table.columns[index]: 0 for index in columns.labels} | scan.counts
    elif first in table.class_names:
        scan.class_names = table.class_names[first]
    else:
        scan.vector = vectors.found()
        unit_rows.record_in(scan, len(table.parts))
    return scan
