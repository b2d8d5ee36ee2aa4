"""What the readers of all formats share."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Located = tuple[Sequence[Any] | None, str]  # A row's cells, or None if it is blank, and where it is.


class Part:
    """One file of a table."""

    name: str
    columns: list[str]
    description: str
    has_header = True
    decimal_commas = False
    fills_with_nulls = False  # whether a nested record has every key that any other has
    class_names: Mapping[str, list[str]] = {}

    def rows(self, skipped: Counter[str]) -> Iterator[Located]:
        raise NotImplementedError


def first_few(items: Iterable[Item], length_of: Callable[[Item], int]) -> list[Item]:
    """Enough of a file's start to recognise its layout by. Empty items are left out."""
    head: list[Item] = []
    characters = 0
    for item in filter(length_of, items):
        head.append(item)
        characters += length_of(item)
        if len(head) >= 1000 or (characters > 4_000_000 and len(head) >= 3):
            break
    return head
