"""How a text file is delimited and quoted, if it is a table at all. `csv` does the parsing."""

import csv
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trainer.config import Data
from trainer.data import column_names, limits
from trainer.data.readers.cells import is_categorical, is_numeric
from trainer.data.readers.csv.grid import Record, Rows, column, count_known_names, filled
from trainer.data.readers.text import TextFile
from trainer.errors import UserError

ONE_COLUMN = "\udc00"  # A delimiter that decoded text cannot hold.
DELIMITERS = {"\t": "tab", ";": "semicolon", "|": "pipe", ",": "comma"}
SEPARATOR_HINT = re.compile(r'"?sep=([^"])"?[,;\t]*', re.IGNORECASE)
_OPENING_QUOTE = re.compile(' *"')
_UNSPACED = "[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"  # Thai, Lao, Japanese and Chinese
_CLAUSE = re.compile(f"[.!?。！？…]$|{_UNSPACED}{{6}}")
# One sentence that runs across a row's cells, which are joined by a tab.
_PROSE = re.compile(f"{_UNSPACED}\\w{{0,3}}\t\\w{{0,9}}{_UNSPACED}|^[^\t]*[^.!?\t]\t.*[.!?。！？…][\"'”)]*$")

# The ways to quote, as the summary names them.
STANDARD = "quoted cells"
ESCAPED = "quoted cells with backslash escapes"
ESCAPED_QUOTES = 'quoted cells with \\" for a quote'  # Other backslashes are text.
LOOSE = "quoted cells with unescaped quotes inside"
BARE = "quotes as plain text"

csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_CHARACTERS))


class Dialect(NamedTuple):
    delimiter: str
    quoting: str = STANDARD
    spaced: bool = False  # Whether spaces after a delimiter belong to the layout.
    width: int = 1  # How many cells most lines have.

    def layout(self) -> str:
        name = DELIMITERS.get(self.delimiter, repr(self.delimiter))
        return "a text a line" if self.delimiter == ONE_COLUMN else f"{name}-separated"

    def rows(self, lines: Iterable[str], strict: bool = True) -> Any:
        if self.quoting in (BARE, LOOSE):
            return map(self.split, lines)
        if self.quoting == ESCAPED_QUOTES:
            lines = (line.replace('\\"', '""') for line in lines)
        return csv.reader(
            (line + "\n" for line in lines),
            delimiter=self.delimiter,
            escapechar="\\" if self.quoting == ESCAPED else None,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def split(self, line: str) -> list[str]:
        """One line's cells, where its quotes are not CSV's."""
        if self.quoting == BARE or '"' not in line:
            cells = line.split(self.delimiter, limits.COLUMNS)
            return [cell.lstrip(" ") for cell in cells] if self.spaced else cells
        return list(self._loosely_quoted_cells(line + self.delimiter))

    def _loosely_quoted_cells(self, line: str) -> Iterator[str]:
        """Only a quote before a delimiter closes a cell. One pattern would need memory for every quote."""
        mark = re.escape(self.delimiter)
        quotes = re.compile(f'""|" *{mark}')
        unquoted = re.compile(f"{' *' * self.spaced}([^{mark}]*){mark}")
        start = 0
        while start < len(line):
            opening = _OPENING_QUOTE.match(line, start)
            later = quotes.finditer(line, opening.end()) if opening else ()
            closing = next((each for each in later if each[0] != '""'), None)
            if opening and closing:
                yield line[opening.end() : closing.start()].replace('""', '"')
                start = closing.end()
            else:
                cell = next(unquoted.finditer(line, start))
                yield cell[1]
                start = cell.end()

    def records(self, lines: Iterable[str], name: str, strict: bool = True) -> Iterator[Record]:
        """Each row, with the line that it starts on."""
        reader = self.rows(lines, strict)
        number = 1
        try:
            for cells in reader:
                yield number, cells
                number = getattr(reader, "line_num", number) + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long(f"{name} line {number}") from error
            raise UserError(
                f"{name} line {number}: a quoted cell is never closed, or goes on after its closing quote. "
                'Write a quote inside a cell as "", or set Data.quoting=False if quotes are plain text.'
            ) from error


class _Trial(NamedTuple):
    """The first lines, split at one delimiter."""

    evenness: float  # The share of rows that have the usual width.
    rows: Rows
    dialect: Dialect


def detect_delimiter(text: TextFile, data: Data) -> Dialect:
    if data.delimiter is not None:
        return _try_delimiter(parse_delimiter(data.delimiter), text).dialect
    if text.head and (hint := SEPARATOR_HINT.fullmatch(text.head[0])):
        return _try_delimiter(hint[1], text).dialect
    trials = [_try_delimiter(mark, text) for mark in DELIMITERS if any(mark in line for line in text.head)]
    named = [trial for trial in trials if _count_header_names(trial, data) > 1]
    tables = named or [trial for trial in trials if _is_table(trial, text, data)]
    # Tabs are rare in text, so they win unless they split the lines much less evenly.
    tables.sort(key=lambda trial: -trial.evenness - 0.2 * (trial.dialect.delimiter == "\t"))
    for rival in tables[1:] if tables and tables[0].dialect.delimiter != "\t" else ():
        mark = re.escape(rival.dialect.delimiter)
        tight = re.compile(f"(?<![0-9]){mark}(?! )|{mark}(?![ 0-9])")  # Not punctuation or a decimal comma.
        everywhere = all(tight.search(line) and '"' not in line for line in text.head)
        if everywhere and rival.evenness == tables[0].evenness:
            marks = " and ".join(DELIMITERS[trial.dialect.delimiter] + "s" for trial in (tables[0], rival))
            raise UserError(f"{text.name}: both {marks} split every line evenly. Set Data.delimiter.")
    return tables[0].dialect if tables else Dialect(ONE_COLUMN)


def parse_delimiter(setting: str) -> str:
    delimiter = {"\\t": "\t", "tab": "\t", "": ONE_COLUMN}.get(setting, setting)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UserError(f'Data.delimiter is {setting!r}. Give one character, or "" for a text a line.')
    return delimiter


def fits_given_delimiter(text: TextFile, data: Data) -> bool:
    """Whether Data.delimiter is set and is meant for this file, rather than only for another of the job's."""
    if data.delimiter is None:
        return False
    return not data.delimiter or any(parse_delimiter(data.delimiter) in line for line in text.head[:1])


def _try_delimiter(delimiter: str, text: TextFile) -> _Trial:
    """Splits the lines in the way that makes them most even."""
    lines = [line for line in text.head if not SEPARATOR_HINT.fullmatch(line)]
    # Spaces after a delimiter belong to the layout when they are the rule, from the first row on.
    unquoted = re.sub('"[^"]*"', "q", "\n".join(line[:10_000] for line in lines)).split("\n")
    spaces = [cell[0] == " " for line in unquoted for cell in line.split(delimiter)[1:] if cell]
    spaced = delimiter == " " or (delimiter != "\t" and any(spaces[:1]) and statistics.mean(spaces) >= 0.6)
    best = _Trial(0.0, [], Dialect(delimiter))
    for quoting in (ESCAPED if any('\\"' in line for line in lines) else STANDARD, STANDARD, BARE):
        records = Dialect(delimiter, quoting, spaced).records(lines, text.name, strict=False)
        rows = [[cell.strip() for cell in row[: limits.COLUMNS + 1]] for _, row in records if any(row)]
        widths = list(map(len, rows)) or [1]
        width = max(statistics.multimode(widths))
        evenness = widths.count(width) / len(widths)
        if (evenness, len(rows)) > (best.evenness, len(best.rows)) and (width > 1 or not best.rows):
            best = _Trial(evenness, rows, Dialect(delimiter, STANDARD, spaced, width))
        if best.evenness == 1 and delimiter != "\t":
            break  # Quotes round every line make one column of a file, whatever lies between them.
    return best


def _count_header_names(trial: _Trial, data: Data) -> int:
    """The most known column names in an early row of several short cells."""
    rows = zip(trial.rows, count_known_names(trial.rows, data), strict=False)
    headers = [(row, count) for row, count in rows if len(row) == trial.dialect.width or row is trial.rows[0]]
    short = [
        n for row, n in headers if len(row) > 1 and (n == len(row) or all(x.count(" ") < 3 for x in row))
    ]
    return max(short, default=0)


def _is_table(trial: _Trial, text: TextFile, data: Data) -> bool:
    """Whether the delimiter separates columns, as opposed to being punctuation in prose."""
    mark, _, _, width = trial.dialect
    title = next((at for at, row in enumerate(trial.rows[: min(5, len(trial.rows) // 2)]) if len(row) > 1), 0)
    rows = trial.rows[title:]
    split = [row for row in rows if len(row) > 1 and (mark != "\t" or row[0] or filled(row) > 1)]  # No indent
    if not split or len(split) < len(rows) * 0.6:
        return False
    is_csv = text.named_as_table
    has_name = _count_header_names(trial, data) > 0
    is_even = width > 1 and sum(len(row) == width for row in rows) >= len(rows) * (0.6 if is_csv else 0.95)
    is_tight = _count_tight_lines(mark, text) >= len(split) * 0.9
    ends = [column(split[len(split) > 2 :], edge) for edge in (0, -1)]
    ends = [values for values in ends if len(values) > 1 and not any(map(_CLAUSE.search, values))]
    has_labels = any(map(is_categorical, ends))
    if column_names.is_known(text.head[0].strip('"'), data) and len(trial.rows[0]) == 1:
        return has_name or (has_labels and is_tight)  # A lone name heads one column, or is a table's title.
    is_quoted = any(f'"{mark}"' in line or ('"' in line and line.count(mark) >= width) for line in text.head)
    is_prose = sum(bool(_PROSE.search("\t".join(row))) for row in split) > len(split) / 2
    return (
        mark == "\t"
        or (has_name and is_csv)
        or (is_even and is_quoted and trial.evenness >= 0.9)
        or (len(split) >= len(rows) * 0.95 and (any(map(is_numeric, ends)) or (has_labels and is_csv)))
        or (is_tight and has_labels)
        or (is_tight and is_even and (is_csv or has_name or mark == "|" or not is_prose))
    )


def _count_tight_lines(mark: str, text: TextFile) -> int:
    """Counts lines that use the mark unlike prose, where it precedes a space or groups thousands."""
    tight = re.compile(r"(?<!\d),(?! )|,(?! |\d{3})" if mark == "," else f"[{mark}](?! )")
    return sum(map(bool, map(tight.search, text.head)))


def detect_quoting(text: TextFile, standard: Dialect, setting: bool | None) -> str:
    """The likeliest way of quoting that fits the whole file. If none does, reading names the fault."""
    if setting is not None or not text.holds('"'):
        return STANDARD if setting else BARE
    quoted = [line for line in text.head if '"' in line]
    loose = standard._replace(quoting=LOOSE)
    bare = standard._replace(quoting=BARE)
    enclosed = sum(loose.split(line) != bare.split(line) for line in quoted)
    is_usual = enclosed > len(text.head) / 2
    if _fits(text, standard):
        # A CSV writer doubles each quote that belongs to a cell, so single ones show that there was none.
        kept = sum(cell.count('"') for row in standard.rows(text.head, strict=False) for cell in row)
        are_text = kept > 2 * sum(line.count('""') for line in quoted) and not is_usual
        return BARE if are_text and _fits(text, bare) else STANDARD
    is_loose = is_usual or (standard.delimiter in ",;" and enclosed > len(quoted) / 2)
    others = [LOOSE] if is_loose else [BARE, LOOSE]
    if text.holds('\\"'):
        # A writer that escapes backslashes leaves none on its own.
        escape = re.compile(rf'\\([\\"{re.escape(standard.delimiter)}]|$)')
        others.insert(0, ESCAPED_QUOTES if any("\\" in escape.sub("", x) for x in text.lines()) else ESCAPED)
    return next((quoting for quoting in others if _fits(text, standard._replace(quoting=quoting))), STANDARD)


def _fits(text: TextFile, dialect: Dialect) -> bool:
    """Whether this quoting explains every row of unusual width. Titles and empty margins are allowed."""
    width = dialect.width
    misfits = (row for row in dialect.rows(text.lines()) if len(row) < width or any(row[width:]))
    try:
        return not any(re.search('["\n\t]', "".join(row).strip("\t")) for row in misfits)
    except csv.Error:
        return False
