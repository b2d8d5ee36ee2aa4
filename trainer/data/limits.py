"""Limits far above real use, so that a broken file is refused before it fills the memory."""

import math
from collections.abc import Mapping
from typing import Any

from trainer.errors import UserError

RECORD_CHARACTERS = 32_000_000
BLANK_LINES = 2_000_000  # A spreadsheet may pad a table with up to 1,048,576.
JSON_DEPTH = 100
COLUMNS = 20_000
RECORD_BYTES = 4 * RECORD_CHARACTERS  # For an Arrow or Parquet row, which may also hold an image.
# Text compresses 3 to 10 times. Files that expand to less than EXPANDED_BYTES are exempt from the ratio.
EXPANSION = 200
EXPANDED_BYTES = 32_000_000
_MOST_BITS = 14_000  # Python refuses to write an integer of over 4,300 digits.
_CHARACTERS_A_VALUE = 3  # The least that JSON needs, with a comma and a space.


def too_long(where: str) -> UserError:
    remedy = "Split it into shorter records, or look there for a quote that is never closed."
    return UserError(f"{where}: a record is past the limit of {RECORD_CHARACTERS:,} characters. {remedy}")


def too_blank(where: str) -> UserError:
    limit = f"{BLANK_LINES:,} lines or {RECORD_CHARACTERS:,} characters"
    return UserError(f"{where}: empty rows go on past the limit of {limit}. Remove them.")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: nested past the limit of {JSON_DEPTH} levels.")


def check_expansion(unpacked: int, packed: int, where: str) -> None:
    if unpacked > max(EXPANDED_BYTES, EXPANSION * packed):
        raise UserError(
            f"{where} expands past the limit of {EXPANSION} times its size, so it is mostly repetition. "
            "If that is meant, save its rows without compression, as CSV or JSON Lines."
        )


def too_wide(where: str) -> UserError:
    return UserError(f"{where}: the table is past the limit of {COLUMNS:,} columns. Save one record a row.")


def check_record_size(record: Any, where: str) -> None:
    """Holds a record in memory to the limits of one in a file, before anything copies or prints it."""
    # Each container is measured once, since lists that share their items can stand for billions of them.
    # The containers are kept too, so that no other object gets the id of one.
    measured: dict[int, tuple[Any, int, int]] = {}
    enclosing: set[int] = set()

    def measure(value: Any) -> tuple[int, int]:
        """About how many characters the value has as JSON, and how many levels."""
        if isinstance(value, str | bytes):
            return len(value) + _CHARACTERS_A_VALUE, 0
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise too_long(where)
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
        if len(enclosing) > JSON_DEPTH:
            raise too_deep(where)
        enclosing.add(id(container))
        items = container.tolist() if hasattr(container, "tolist") else container
        if isinstance(items, Mapping):
            items = [*items, *items.values()]
        elif not isinstance(items, list | tuple):
            items = [items]
        size = _CHARACTERS_A_VALUE
        if len(items) * _CHARACTERS_A_VALUE > RECORD_CHARACTERS:
            raise too_long(where)
        levels = 0
        for item_size, item_levels in map(measure, items):
            size += item_size
            levels = max(levels, item_levels)
        enclosing.remove(id(container))
        return size, levels + 1

    size, levels = measure(record)
    if levels > JSON_DEPTH:
        raise too_deep(where)
    if size > RECORD_CHARACTERS:
        raise too_long(where)
