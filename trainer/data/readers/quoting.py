"""Whether a delimited file's quotes enclose cells or are plain text."""

import dataclasses
import itertools

from trainer.config import Data
from trainer.data.readers.dialect import BrokenQuote, Dialect, usual_width
from trainer.data.readers.grid import TITLE_ROWS, filled
from trainer.data.readers.text import TextFile
from trainer.errors import UserError


def detect_quoting(text: TextFile, head: list[str], dialect: Dialect, data: Data) -> Dialect:
    """Reads the whole file: one stray quote on a late line can swallow all the rows after it."""
    bare = dataclasses.replace(dialect, quoting="bare")
    if data.quoting is not None:
        return dialect if data.quoting else bare
    if not any('"' in chunk for chunk in text.chunks()):
        return bare
    width = usual_width(dialect, head)
    try:
        misfits = _misfits(text, dialect, width)
    except BrokenQuote as error:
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
    except BrokenQuote:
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
