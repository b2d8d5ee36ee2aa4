"""JSON and JSON Lines. `json` parses one record at a time, so a file may be of any size."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import more_itertools
import regex

from trainer.config import Data
from trainer.data import column_names, limits
from trainer.data.files.streams import extension
from trainer.data.readers.cells import short_repr
from trainer.data.readers.csv.dialect import fits_given_delimiter
from trainer.data.readers.part import LocatedCells, Part
from trainer.data.readers.text import TextFile
from trainer.errors import UserError

_DECODER = json.JSONDecoder(strict=False)  # Tabs typed into a string do no harm.
_OBJECT_START = re.compile(r'\{\s*("[^"\n]*"\s*:|\})')
_ARRAY_START = re.compile(r'\[\s*(\{\s*["}]|\]$|\[\s*"|"(\\.|[^"\\\n])*+"\s*(,\s*["\d]|\]$))')
_OPENING = re.compile(r'(?s)\s*(\[|\{.*?"(data|rows|records|examples|items|results|instances)"\s*:\s*\[)')
# Before Python 3.11.5, `re` ends a possessive group where its last, failed, repetition stopped.
_BETWEEN_RECORDS = regex.compile(r"(?:[\s,\ufeff]+|\]\s*\[)*+")  # Arrays may have been joined.
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def is_json(text: TextFile, data: Data) -> bool:
    start = text.start().strip()
    if extension(text.file) in (".json", ".jsonl", ".ndjson"):  # If broken, it must not pass as plain text.
        return start.startswith(("{", "[", '"', "//", "#", "/*", "```"))
    if fits_given_delimiter(text, data):
        return False
    return bool(_OBJECT_START.match(start) or _ARRAY_START.match(start))


def _try_parse(source: str) -> Any:
    try:
        return _DECODER.decode(source)
    except (ValueError, RecursionError):
        return None


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(item) for item in items if isinstance(item, list | dict)), default=0)


def _decode(source: str, start: int, name: str, line: int) -> tuple[Any, int]:
    """The value that starts at a position, on the given line, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(source, start)
        openings = source.count("[", start, end) + source.count("{", start, end)
        if openings > limits.JSON_DEPTH and _depth(value) > limits.JSON_DEPTH:
            raise RecursionError
    except RecursionError:
        raise limits.too_deep(f"{name} line {line}") from None
    except ValueError as error:
        end = getattr(error, "pos", start)
        if (len(source) if "Unterminated" in str(error) else end) - start > limits.RECORD_CHARACTERS:
            raise limits.too_long(f"{name} line {line}") from None
        line += source.count("\n", start, end)
        problem = f"{getattr(error, 'msg', error)}: {source[end : end + 20]!r}"
        raise UserError(f"{name} line {line} is not valid JSON. {problem}. Correct it there.") from error
    if end - start > limits.RECORD_CHARACTERS:
        raise limits.too_long(f"{name} line {line}")
    if _SURROGATE.search(source, start, end):  # Tokenizers reject half an emoji, left when a text was cut.
        value = json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))
    return value, end


def parse_json_cell(source: str) -> Any:
    """A cell's whole text as one value, within the limits of a record."""
    source = source.strip()
    value, end = _decode(source, 0, "its JSON", 1)
    if end < len(source):
        raise UserError(f"its JSON is followed by {short_repr(source[end:])}. Correct it there.")
    return value


def _is_json_lines(text: TextFile) -> bool:
    first, _, rest = text.start().strip().partition("\n")
    return bool(rest) and not re.match(r"\[\s*\{", first) and _try_parse(first.rstrip(", \t")) is not None


def _line_records(text: TextFile) -> Iterator[tuple[Any, str]]:
    """Each line's record and where it is. A blank line gives None."""
    for number, line in enumerate(more_itertools.rstrip(map(str.strip, text.lines()), "".__eq__), 1):
        value, end = _decode(line, 0, text.name, number) if line else (None, 0)
        if end < len(line) and line[end:].strip() != ",":
            raise UserError(f"{text.name} line {number} is not valid JSON Lines: more follows the record.")
        yield value, f"{text.name} line {number}"


def _array_opening(text: TextFile) -> tuple[str, Any]:
    """The text before the first record of an array, bare or as in {"data": [...]}, and the fields there."""
    match = _OPENING.match(text.start(limits.RECORD_CHARACTERS))
    fields = _try_parse(match[0] + "]}") if match and match[2] else {}
    return (match[0], fields) if match and fields is not None and "text" not in fields else ("", {})


def _document_records(text: TextFile, opening: str) -> Iterator[tuple[Any, str]]:
    """The elements of the array that opens so, or else values one after another."""
    slack = limits.RECORD_CHARACTERS // 4
    with text.open() as stream:
        # The window always holds a whole record, since it moves on after `slack` characters.
        window = stream.read(limits.RECORD_CHARACTERS + 2 * slack).lstrip("\ufeff")
        start = 0
        end = len(opening)
        line = 1
        for count in itertools.count(1):
            previous, start = start, _BETWEEN_RECORDS.match(window, end).end()  # type: ignore[union-attr]
            line += window.count("\n", previous, start)
            if start - end > slack:
                raise limits.too_blank(f"{text.name} line {line}")
            if start > slack:
                window = window[start:] + stream.read(start)
                start = 0
            if window[start : start + 1] in ("", "]"):
                break
            value, end = _decode(window, start, text.name, line)
            yield value, f"{text.name} line {line}" + (f" (record {count})" if opening else "")
    rest = re.sub(r",\s*\}\s*$", "}", window[start:])
    if (opening or rest) and _try_parse(opening + rest) is None:
        raise UserError(f"{text.name} line {line} is not valid JSON: it is cut off, or ends wrongly.")


def _unfold(document: dict[str, Any], name: str) -> list[Any] | None:
    """The records in a file that is a single object, in the layouts that data frames write."""
    values = list(document.values())
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    groups = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    has_text = any(
        isinstance(document[key], str) and column_names.key(key) in column_names.ANY_TEXT for key in document
    )
    is_chat = any({"role", "content"} <= turns[0].keys() or "from" in turns[0] for turns in groups.values())
    is_sentence = any(
        column_names.key(key) in column_names.WORDS[0] and isinstance(lists[key][0], str) for key in lists
    )
    if has_text or is_chat or is_sentence:
        return None
    if len(groups) > 1:
        raise UserError(f"{name} holds several lists of records ({', '.join(groups)}). Give each a file.")
    if groups:
        return next(iter(groups.values()))
    if all(isinstance(value, dict) for value in values):
        index = dict.fromkeys(key for value in values for key in value)
        if all(map(str.isdigit, index)):
            return [{column: cells.get(key) for column, cells in document.items()} for key in index]
        return values if len(values) > 1 else None
    if len(lists) == len(values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


class JsonTable(Part):
    may_omit_columns = True

    def __init__(self, text: TextFile) -> None:
        self.name = text.name
        self._text = text
        self._by_line = _is_json_lines(text)
        self._opening, wrapper = ("", {}) if self._by_line else _array_opening(text)
        self.description = f"{'JSON Lines' if self._by_line else 'JSON'}, {text.encoding}"
        self._column_of: dict[str, str] = {}
        width = 0
        unnamed = None
        for record, where in self._records():  # All of them, since a key may first appear in the last.
            if isinstance(record, dict) and not record.keys() <= self._column_of.keys():
                # A key that is "Text" in some records and "text" in others is one column.
                absent = {
                    column_names.fold(name): name for name in self._column_of.values() if name not in record
                }
                new = [key for key in record if key not in self._column_of]
                self._column_of |= {key: absent.pop(column_names.fold(key), key) for key in new}
            elif record is not None and not isinstance(record, dict):
                width = max(width, len(record) if isinstance(record, list) else 1)
                unnamed = (
                    unnamed or f"{where}: expected an object with named fields, not {short_repr(record)}"
                )
            if max(width, len(self._column_of)) > limits.COLUMNS:
                raise limits.too_wide(where)
        if self._column_of and unnamed:
            raise UserError(f"{unnamed}. Give every record the same form.")
        named = list(dict.fromkeys(self._column_of.values()))
        if isinstance(wrapper.get("columns"), list) and len(wrapper["columns"]) == width:
            named = named or [str(column) for column in wrapper["columns"]]
        self.has_header = bool(named)
        self.columns = named or [str(index) for index in range(width)]

    def _records(self) -> Iterator[tuple[Any, str]]:
        if self._by_line:
            return _line_records(self._text)
        head, records = more_itertools.spy(_document_records(self._text, self._opening), 2)
        is_one_object = not self._opening and len(head) == 1 and isinstance(head[0][0], dict)
        if is_one_object and (unfolded := _unfold(head[0][0], self.name)) is not None:
            return ((record, f"{self.name} record {number}") for number, record in enumerate(unfolded, 1))
        return records

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[LocatedCells]:
        has_aliases = len(self._column_of) > len(self.columns)
        for record, where in self._records():
            if record is None or record in ({}, []):
                yield None, where
            elif isinstance(record, dict):
                if has_aliases:
                    record = {self._column_of[key]: value for key, value in record.items()}
                yield list(map(record.get, self.columns)), where
            else:
                cells = record if isinstance(record, list) else [record]
                yield cells + [None] * (len(self.columns) - len(cells)), where
