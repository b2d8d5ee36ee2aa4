"""A row, and its cells as texts, labels and numbers."""

import ast
import contextlib
import functools
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.data import limits
from trainer.errors import UserError

_STRAY_SPACES = re.compile(r"^[\s\u200b\u2060\ufeff]+|[\s\u200b\u2060\ufeff]+$")
_WHOLE = re.compile(r"([+-]?(?:0|[1-9][0-9]*))(?:\.0+|,00?)?")
_EXPONENT = re.compile(r"-?[0-9]\.[0-9]+[eE][+-]?[0-9]{1,2}|-?[0-9][eE][+-][0-9]{2}")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([ ,.'])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_LIST_ITEM = re.compile(r"""('(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")|(-?\d+)""")

NO_YES_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"))
YES_NO_VALUES = {word: float(value) for pair in NO_YES_PAIRS for value, word in enumerate(pair)}


class Row(NamedTuple):
    values: Sequence[Any]
    where: str
    place: int = 0  # Among the data rows of all the path's files, from 1, with blank rows counted.
    blank: bool = False
    decimal_commas: bool = False  # Whether its file is known to use them, so that 4,750 cannot mean 4750.


def short_repr(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def is_number(text: str) -> bool:
    return len(text) < 40 and _NUMBER.fullmatch(text.strip()) is not None


def is_numeric(values: Sequence[str]) -> bool:
    return bool(values) and sum(map(is_number, values)) >= len(values) * 0.9


def is_categorical(values: Sequence[str]) -> bool:
    """Short values that repeat, as labels do."""
    return (
        len(set(values)) <= len(values) * 0.7
        and all(len(value) <= 60 for value in values)
        and sum(len(value.split()) for value in values) <= 3 * len(values)
    )


def as_text(value: Any) -> str:
    """A single value as a person would type it."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        # Data frames store an empty cell as NaN, and a whole number beside it as a float.
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_literal(text: str) -> Any:
    """The value that a cell spells as JSON or as a Python literal. Any other text is returned as it is."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text


def parse_flat_list(text: str) -> list[str] | None:
    """The strings and integers of a printed list, or None if a string is malformed.

    `parse_literal` cannot read these: NumPy prints no commas, and Python would join `['a' 'b']` into one.
    """
    try:
        return [integer or ast.literal_eval(quoted) for quoted, integer in _LIST_ITEM.findall(text)]
    except (SyntaxError, ValueError):
        return None


class _JsonObject(dict):
    """The value of a Json cell. It has only the keys that it was given, so its nulls are meant."""


class _JsonArray(list):
    """The same for a list."""


def mark_as_json(value: Any) -> Any:
    """An equal value, which `without_nulls` leaves as it is."""
    if isinstance(value, dict):
        return _JsonObject(value)
    return _JsonArray(value) if isinstance(value, list) else value


def without_nulls(value: Any) -> Any:
    """Removes the null keys that Parquet adds to give all nested records the same schema."""
    if isinstance(value, _JsonObject | _JsonArray):
        return value
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value


def text_of(row: Row, index: int) -> str:
    value = row.values[index]
    if isinstance(value, list | tuple | dict):
        raise UserError(
            f"{row.where}: expected a text, but found {short_repr(value)}. "
            "Store it as one string, or choose another column (Data.text_column, Data.target_column)."
        )
    if isinstance(value, str | bytes) and len(value) > limits.RECORD_CHARACTERS:
        raise limits.too_long(row.where)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UserError(f"{row.where}: {short_repr(value)} is not UTF-8. Store it as a string.") from None
    return as_text(value)


def label_of(value: Any) -> str | None:
    """One spelling for each label, however a spreadsheet or a person wrote it. None when empty."""
    return _normalise_label(as_text(value))


@functools.lru_cache(maxsize=4096)
def _normalise_label(text: str) -> str | None:
    text = unicodedata.normalize("NFC", _STRAY_SPACES.sub("", text)).replace("\xa0", " ")
    if whole := _WHOLE.fullmatch(text):
        return "0" if whole[1] == "-0" else whole[1].removeprefix("+")
    if _EXPONENT.fullmatch(text):
        return as_text(float(text))
    if text.lower() in ("true", "false"):
        return text.lower()
    return text or None


def number_of(row: Row, index: int) -> float:
    value = row.values[index]
    text = as_text(int(value) if isinstance(value, bool) else value)
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip()
    grouped = _THOUSANDS.fullmatch(text)
    if grouped and not _NUMBER.fullmatch(text):
        text = text.replace(grouped[1], "")
    elif grouped and grouped[1] == "," and not row.decimal_commas:
        readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise UserError(f"{row.where}: {text} could mean {readings}. Write the number in one of those ways.")
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    if not math.isfinite(number):
        found = short_repr(value) if text else "an empty cell"
        raise UserError(f"{row.where}: expected a finite number, but found {found}. Correct or remove it.")
    return number
