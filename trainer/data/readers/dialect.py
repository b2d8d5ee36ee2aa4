"""How a delimited file separates and quotes its cells."""

import csv
import dataclasses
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
            raise _BrokenQuote(
                f"{name} line {number}: a quoted cell is never closed, or goes on after its closing quote. "
                'Write a quote inside a cell as "", or set Data.quoting=False if quotes are plain text.'
            ) from error


class _BrokenQuote(UserError):
    pass


@dataclass(frozen=True)
class _Trial:
    """The first lines, split at one delimiter."""

    dialect: Dialect
    rows: list[list[str]]
    width: int
    agreement: float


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
        count = sum(names.is_known(cell, data) for cell in row)
        fits = position == 0 or len(row) == trial.width
        if len(row) > 1 and (count > 1 or (fits and all(len(cell.split()) <= 3 for cell in row))):
            counts.append(count if count > 1 or len(row) <= trial.width else 0)
    return max(counts)


def _is_table(trial: _Trial, suffix: str) -> bool:
    rows, delimiter = trial.rows, trial.dialect.delimiter
    # Rows with nothing before their tab are indented prose.
    split = [row for row in rows if len(row) > 1 and (delimiter != "\t" or filled(row) > 1)]
    if not split or len(split) < len(rows) * 0.6:
        return False
    if delimiter == "\t":
        return True
    for edge in (0, -1):
        values = [row[edge].strip() for row in split[len(split) > 2 :] if row[edge].strip()]
        if len(set(values)) > 1 and (is_categorical(values) or is_numeric(values)):
            return True
    # In prose, a space follows a comma, or digits surround it.
    tight = sum(
        any(
            not right.startswith(" ")
            and not (delimiter == "," and left[-1:].isdigit() and right[:3].isdigit())
            for left, right in itertools.pairwise(row)
        )
        for row in split
    )
    enough = 0.6 if suffix in TABLE_EXTENSIONS else 0.95
    return trial.width > 1 and trial.agreement >= enough and tight >= len(split) * 0.9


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
    best, *others = sorted(tables, key=lambda trial: (trial.dialect.delimiter != "\t", -trial.agreement))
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
    """Spaces after a delimiter belong to the layout only when every delimiter has one."""
    delimiter = trial.dialect.delimiter
    if delimiter == "\t":
        return Dialect(delimiter)
    later = [cell for row in trial.rows if len(row) == trial.width for cell in row[1:] if cell]
    spaced = trial.dialect.spaced or (bool(later) and all(cell.startswith(" ") for cell in later))
    return Dialect(delimiter, spaced=spaced or delimiter == " ")


def detect_quoting(text: TextFile, head: list[str], dialect: Dialect, data: Data) -> Dialect:
    """Reads the whole file: one stray quote on a late line can swallow all the rows after it."""
    bare = dataclasses.replace(dialect, quoting="bare")
    if data.quoting is not None:
        return dialect if data.quoting else bare
    if not any('"' in chunk for chunk in text.chunks()):
        return bare
    width = _try(dialect.delimiter, head).width
    try:
        misfits = _misfits(text, dialect, width)
    except _BrokenQuote as error:
        return _despite_broken_quotes(text, dialect, width, error)
    if any('\\"' in line for line in head) and misfits:
        escaped = dataclasses.replace(dialect, quoting="backslash")
        if _fits(text, escaped, width):
            return escaped
    bare_misfits = _misfits(text, bare, width, most=misfits)
    if bare_misfits > misfits:
        return dialect
    return (
        bare
        if (bare_misfits < misfits and dialect.delimiter == "\t") or _has_bare_quotes(text, dialect)
        else dialect
    )


def _misfits(text: TextFile, dialect: Dialect, width: int, most: float = float("inf")) -> int:
    count = 0
    for _, cells in dialect.records(text.lines(), text.name):
        if len(cells) != width and filled(cells):
            count += 1
            if count > most:
                break
    return count


def _has_bare_quotes(text: TextFile, dialect: Dialect) -> bool:
    """A CSV writer quotes every cell that holds a quote, so an unquoted one shows there was none."""
    lines, source = itertools.tee(text.lines())
    reader = dialect.reader(lines)
    stray = doubled = quoted = total = used = 0
    for cells in reader:
        raw = "\n".join(itertools.islice(source, reader.line_num - used))
        used, total = reader.line_num, total + 1
        if '"' in raw:
            inner = ['"' + cell.replace('"', '""') + '"' in raw for cell in cells if '"' in cell]
            stray, doubled, quoted = stray + inner.count(False), doubled + sum(inner), quoted + all(inner)
    return stray > doubled and quoted <= total / 2


def _fits(text: TextFile, dialect: Dialect, width: int) -> bool:
    """Whether every line with a quote in it splits into the table's columns."""
    try:
        if dialect.quoting == "backslash":
            return _misfits(text, dialect, width, most=TITLE_ROWS) <= TITLE_ROWS
    except _BrokenQuote:
        return False
    rows = (dialect.split(line) for line in text.lines() if '"' in line)
    return all(len(cells) >= width and not filled(cells[width:]) for cells in rows)


def _despite_broken_quotes(text: TextFile, dialect: Dialect, width: int, error: UserError) -> Dialect:
    escaped, loose, bare = (
        Dialect(dialect.delimiter, quoting, dialect.spaced) for quoting in ("backslash", "loose", "bare")
    )
    quoted = wrapped = escapes = total = 0
    for line in text.lines():
        total += bool(line)
        if '"' in line:
            quoted, escapes = quoted + 1, escapes + ('\\"' in line)
            wrapped += loose.split(line) != bare.split(line)
    if escapes and _fits(text, escaped, width):
        return escaped
    mostly_wrapped = wrapped > quoted / 2 and (wrapped > total / 2 or dialect.delimiter in ",;")
    for candidate in (loose,) if mostly_wrapped else (bare, loose):
        if _fits(text, candidate, width):
            return candidate
    raise error
