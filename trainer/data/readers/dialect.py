"""The dialects of delimited files, and which delimiter a file has."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from trainer.config import Data
from trainer.data.readers import limits, names
from trainer.data.readers.grid import TITLE_ROWS, filled, is_categorical, is_numeric
from trainer.data.readers.sources import extension
from trainer.data.readers.text import TextFile
from trainer.errors import UserError

ONE_COLUMN = "\udc00"  # A delimiter that decoded text cannot hold.
DELIMITERS = {"\t": "tab", ";": "semicolon", "|": "pipe", ",": "comma"}
TABLE_EXTENSIONS = (".csv", ".tsv")
SEPARATOR_HINT = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)

csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    # doubled: RFC 4180. backslash: \" inside quotes. loose: quoted cells whose inner quotes are
    # not escaped. bare: a quote is a character like any other.
    quoting: Literal["doubled", "backslash", "loose", "bare"] = "doubled"
    spaced: bool = False

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        return csv.reader(
            (line + "\n" for line in lines),
            delimiter=self.delimiter,
            escapechar="\\" if self.quoting == "backslash" else None,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def split(self, line: str) -> list[str]:
        """One line's cells, for the dialects in which no cell spans lines."""
        if self.quoting == "bare" or '"' not in line:
            cells = line.split(self.delimiter)
            return [cell.lstrip(" ") for cell in cells] if self.spaced else cells
        mark = re.escape(self.delimiter)
        pattern = f' *"((?:""|.)*?)" *{mark}|{" *" * self.spaced}([^{mark}]*){mark}'
        matches = re.findall(pattern.replace('(?:""|.)', '(?>""|.)'), line + self.delimiter)
        return [quoted.replace('""', '"') or plain for quoted, plain in matches]

    def records(self, lines: Iterable[str], name: str) -> Iterator[tuple[int, list[str]]]:
        if self.quoting in ("bare", "loose"):
            yield from enumerate(map(self.split, lines), 1)
            return
        reader, number = self.reader(lines), 1
        try:
            for cells in reader:
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long(f"{name} line {number}") from error
            raise BrokenQuote(
                f"{name} line {number}: a quoted cell is never closed, or goes on after its closing quote. "
                'Write a quote inside a cell as "", or set Data.quoting=False if quotes are plain text.'
            ) from error


class BrokenQuote(UserError):
    """The quotes are not valid CSV, though another dialect may fit."""


@dataclass(frozen=True)
class _Trial:
    """The first lines, split at one delimiter."""

    dialect: Dialect
    rows: list[list[str]]
    width: int
    agreement: float


def usual_width(dialect: Dialect, head: list[str]) -> int:
    return _try(dialect.delimiter, head).width


def _try(delimiter: str, lines: list[str]) -> _Trial:
    trials = []
    for dialect in (Dialect(delimiter), Dialect(delimiter, spaced=True), Dialect(delimiter, "bare")):
        try:
            cells = map(dialect.split, lines) if dialect.quoting == "bare" else dialect.reader(lines, False)
            rows = [row for row in cells if filled(row)]
        except csv.Error:
            continue
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        trials.append(_Trial(dialect, rows, width, widths[width] / max(len(rows), 1)))
    # Quotes round every line make one column of a file, whatever lies between them.
    if trials[0].width == 1 and trials[0].agreement == 1 and delimiter != "\t":
        return trials[0]
    return max(trials, key=lambda trial: (trial.agreement, len(trial.rows)))


def _header_names(trial: _Trial, data: Data) -> int:
    """How many known names the best early row has, when it reads as a header."""
    counts = [0]
    for position, row in enumerate(trial.rows[:TITLE_ROWS]):
        if len(row) > limits.COLUMNS:
            continue
        count = sum(names.is_known(cell, data) for cell in row)
        even = len(row) == trial.width and trial.agreement > 0.5
        short = all(len(cell.split()) <= 3 for cell in row)
        if len(row) > 1 and (count == len(row) or (short and (even or position == 0))):
            counts.append(count if count > 1 or len(row) <= trial.width else 0)
    return max(counts)


def _is_tight(left: str, right: str, delimiter: str) -> bool:
    """In prose, a space follows a comma, or it groups thousands."""
    return not right.startswith(" ") and not (
        delimiter == "," and left[-1:].isdigit() and right[:3].isdigit()
    )


def _is_table(trial: _Trial, suffix: str) -> bool:
    rows, delimiter = trial.rows, trial.dialect.delimiter
    title = next((index for index, row in enumerate(rows[: min(5, len(rows) // 3)]) if len(row) > 1), 0)
    rows = rows[title:]
    agreement = sum(len(row) == trial.width for row in rows) / max(len(rows), 1)
    # Rows with nothing before their tab are indented prose.
    split = [row for row in rows if len(row) > 1 and (delimiter != "\t" or filled(row) > 1)]
    if not split or len(split) < len(rows) * 0.6:
        return False
    if delimiter == "\t" or (trial.dialect.spaced and agreement >= 0.9):
        return True
    named_so = suffix in TABLE_EXTENSIONS
    tight = sum(any(_is_tight(*pair, delimiter) for pair in itertools.pairwise(row)) for row in split)
    if tight >= len(split) * 0.9 and trial.width > 1 and agreement >= (0.6 if named_so else 0.95):
        return True
    # Otherwise it takes labels at one end of the lines. "Hi, ..." and "..., thanks." are none.
    for edge in (0, -1):
        values = [row[edge].strip() for row in split[len(split) > 2 :] if row[edge].strip()]
        everywhere = len(split) >= len(rows) * 0.95 and len(values) > 1
        if everywhere and is_numeric(values) and not any(value.endswith(".") for value in values):
            return True
        labels = is_categorical(values) and not any(value.endswith((".", "!", "?")) for value in values)
        if values and labels and (tight >= len(split) * 0.9 or (everywhere and named_so)):
            return True
    return False


def detect_delimiter(text: TextFile, head: list[str], data: Data) -> Dialect:
    if data.delimiter is not None:
        delimiter = {"\\t": "\t", "tab": "\t", "": ONE_COLUMN}.get(data.delimiter, data.delimiter)
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise UserError(
                f'Data.delimiter is {data.delimiter!r}, but must be one character, such as "," or "\\t", '
                'or "" for a text a line.'
            )
        return _with_spacing(_try(delimiter, head))
    if head and (hint := SEPARATOR_HINT.fullmatch(head[0])) and hint[1] != '"':
        return _with_spacing(_try(hint[1], head[1:]))
    trials = [_try(mark, head) for mark in DELIMITERS if any(mark in line for line in head)]
    named = max(trials, key=lambda trial: (_header_names(trial, data), trial.agreement), default=None)
    if named and _header_names(named, data) > 1:
        return _with_spacing(named)
    first = next((line for line in head if line.strip()), "")
    lone_name = names.is_known(first.strip('"'), data) and not any(mark in first for mark in DELIMITERS)
    # It could also be a title, such as "Reviews", above a table.
    if lone_name and not any(_header_names(trial, data) and trial.agreement > 0.5 for trial in trials):
        return Dialect(ONE_COLUMN)
    suffix = extension(text.file)
    tables = [trial for trial in trials if _is_table(trial, suffix)]
    if named and _header_names(named, data) and (named in tables or suffix in TABLE_EXTENSIONS):
        return _with_spacing(named)
    if not tables:
        return Dialect(ONE_COLUMN)
    # Tabs are rare in text, so they win unless they split the lines much less evenly.
    best, *others = sorted(
        tables, key=lambda trial: -trial.agreement - 0.2 * (trial.dialect.delimiter == "\t")
    )
    for other in others if best.dialect.delimiter != "\t" else ():
        if other.agreement == best.agreement and _rivals(best, other):
            marks = " and ".join(DELIMITERS[trial.dialect.delimiter] + "s" for trial in (best, other))
            raise UserError(f"{text.name}: both {marks} split every line evenly. Set Data.delimiter.")
    return _with_spacing(best)


def _rivals(best: _Trial, other: _Trial) -> bool:
    """Whether the second delimiter is more than punctuation or decimal commas in the cells."""
    mark = re.escape(other.dialect.delimiter)
    tight = re.compile(f"(?<![0-9]){mark}(?! )|{mark}(?![ 0-9])")
    quoted_well = any('"' in cell for row in other.rows for cell in row) and best.dialect.quoting != "bare"
    return not quoted_well and all(any(map(tight.search, row)) for row in best.rows)


def _with_spacing(trial: _Trial) -> Dialect:
    """Spaces after a delimiter belong to the layout when they are the rule, from the first row on."""
    delimiter = trial.dialect.delimiter
    if delimiter == "\t":
        return Dialect(delimiter)
    later = [cell for row in trial.rows if len(row) == trial.width for cell in row[1:] if cell]
    spaces = [cell.startswith(" ") for cell in later]
    spaced = trial.dialect.spaced or (any(spaces[:1]) and sum(spaces) >= len(spaces) * 0.6)
    return Dialect(delimiter, spaced=spaced or delimiter == " ")
