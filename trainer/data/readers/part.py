"""The interface that the reader of each file format implements."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from trainer.data import limits

Item = TypeVar("Item")
LocatedCells = tuple[Sequence[Any] | None, str]  # A row's cells, or None if it is blank, and where it is.


class Part:
    """One file (shard) of a table."""

    name: str
    columns: list[str]
    description: str
    has_header = True
    decimal_commas = False
    fills_with_nulls = False  # whether a nested record has every key that any other has
    may_omit_columns = False  # whether a column is there only if some record has it
    class_names: Mapping[str, list[str]] = {}

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[LocatedCells]:
        """With `keep_all`, as for predictions, no row below the header is left out."""
        raise NotImplementedError


def locate_rows(rows: Iterable[Any], name: str) -> Iterator[LocatedCells]:
    """Adds each row's number, for formats that have no lines. A row of nulls becomes None."""
    last_filled = 0
    for number, values in enumerate(rows, 1):
        if values.count(None) < len(values):
            last_filled = number
        elif number - last_filled > limits.BLANK_LINES:
            raise limits.too_blank(f"{name} row {last_filled + 1}")
        yield values if last_filled == number else None, f"{name} row {number}"


def take_head(items: Iterable[Item], length_of: Callable[[Item], int]) -> list[Item]:
    """Enough of a file's first items to infer its format from. Empty items are left out."""
    head: list[Item] = []
    characters = 0
    for item in filter(length_of, items):
        head.append(item)
        characters += length_of(item)
        if len(head) >= 1000 or (characters > 4_000_000 and len(head) >= 3):
            break
    return head
