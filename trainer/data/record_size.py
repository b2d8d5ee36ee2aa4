"""Holds a record in memory to the limits of one in a file, before anything copies or prints it."""

import math
from collections.abc import Mapping
from typing import Any

from trainer.data import limits
from trainer.errors import UserError

_MOST_BITS = 14_000  # Python refuses to write an integer of over 4,300 digits.
_CHARACTERS_A_VALUE = 3  # The least that JSON needs, with a comma and a space.


def check_record_size(record: Any, where: str) -> None:
    # Each container is measured once, since lists that share their items can stand for billions of them.
    # The containers are kept too, so that no other object gets the id of one.
    measured: dict[int, tuple[Any, int, int]] = {}
    enclosing: set[int] = set()

    def measure(value: Any) -> tuple[int, int]:
        """About how many characters the value has as JSON, and how many levels."""
        if isinstance(value, str | bytes):
            return len(value) + _CHARACTERS_A_VALUE, 0
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise limits.too_long(where)
        if hasattr(value, "shape") and hasattr(value, "tolist") and getattr(value, "dtype", None) != "O":
            return math.prod(value.shape) * _CHARACTERS_A_VALUE, len(value.shape)
        if not (isinstance(value, list | tuple | Mapping) or hasattr(value, "tolist")):
            return _CHARACTERS_A_VALUE, 0
        if id(value) not in measured:
            measured[id(value)] = (value, *measure_container(value))
        return measured[id(value)][1:]

    def measure_container(container: Any) -> tuple[int, int]:
        if id(container) in enclosing:
            raise UserError(f"{where} contains itself, so it is nested past any limit. Remove the cycle.")
        if len(enclosing) > limits.JSON_DEPTH:
            raise limits.too_deep(where)
        enclosing.add(id(container))
        items = container.tolist() if hasattr(container, "tolist") else container
        if isinstance(items, Mapping):
            items = [*items, *items.values()]
        elif not isinstance(items, list | tuple):
            items = [items]
        size = _CHARACTERS_A_VALUE
        if len(items) * _CHARACTERS_A_VALUE > limits.RECORD_CHARACTERS:
            raise limits.too_long(where)
        levels = 0
        for item_size, item_levels in map(measure, items):
            size += item_size
            levels = max(levels, item_levels)
        enclosing.remove(id(container))
        return size, levels + 1

    size, levels = measure(record)
    if levels > limits.JSON_DEPTH:
        raise limits.too_deep(where)
    if size > limits.RECORD_CHARACTERS:
        raise limits.too_long(where)
