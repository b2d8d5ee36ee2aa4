"""CSV, TSV and plain text with a text a line."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator

from trainer.config import Data
from trainer.data.readers import names
from trainer.data.readers.cells import Row, is_number
from trainer.data.readers.dialect import (
    DELIMITERS,
    ONE_COLUMN,
    SEPARATOR_HINT,
    TABLE_EXTENSIONS,
    Dialect,
    detect_delimiter,
)
from trainer.data.readers.grid import Grid, Record, first_records
from trainer.data.readers.quoting import detect_quoting
from trainer.data.readers.sources import extension
from trainer.data.readers.text import TextFile
from trainer.errors import UserError

_QUOTING = {
    "doubled": "quoted cells",
    "backslash": "quoted cells with backslash escapes",
    "loose": "quoted cells with unescaped quotes inside",
    "bare": "quotes as plain text",
}


class Delimited:
    def __init__(self, text: TextFile, data: Data) -> None:
        self.name, self._text, self._data = text.name, text, data
        head = text.head()
        first = next((line for line in head if line.strip()), "")
        if first.startswith("```"):
            raise UserError(f"{self.name} starts with a Markdown code fence. Remove the lines with ```.")
        dialect = detect_delimiter(text, head, data)
        named = names.is_known(first.strip('"'), data) and data.header is not False
        if dialect.delimiter == ONE_COLUMN and not named and extension(text.file) not in TABLE_EXTENSIONS:
            # Plain text: quotes are part of it, and its first line is a text like the others.
            self._dialect = Dialect(ONE_COLUMN, "doubled" if data.quoting else "bare")
            data = dataclasses.replace(data, header=bool(data.header))
        else:
            self._dialect = detect_quoting(text, head, dialect, data)
        remedy = (
            "Put quotes round a text that holds the delimiter or a line break, "
            "or set Data.delimiter or Data.quoting."
        )
        self._grid = Grid(first_records(self._records()), data, self.name, "line", remedy)
        self._grid.decimal_commas |= dialect.delimiter == ";"
        self.columns, self.has_header = self._grid.columns, self._grid.has_header
        layout = DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter)) + "-separated"
        self.description = ", ".join(
            [
                "a text a line" if dialect.delimiter == ONE_COLUMN else layout,
                text.encoding,
                _QUOTING[self._dialect.quoting],
                "with a header" if self.has_header else "no header",
            ]
        )

    def _records(self) -> Iterator[Record]:
        lines = self._text.lines()
        first = next(lines, "")
        first = "" if SEPARATOR_HINT.fullmatch(first) else first
        return self._dialect.records(itertools.chain([first], lines), self.name)

    def rows(self, skipped: Counter[str]) -> Iterator[Row]:
        records = self._records()
        if self._dialect.quoting == "doubled" and self._data.quoting is None and self._grid.width > 1:
            records = self._refuse_merged(records)
        return self._grid.rows(records, skipped)

    def _refuse_merged(self, records: Iterator[Record]) -> Iterator[Record]:
        """Two stray quotes make valid CSV of the rows between them, as one long cell."""
        delimiter = self._dialect.delimiter
        for record in records:
            if "\n" in delimiter.join(record[1]) and self._holds_rows(record[1]):
                raise UserError(
                    f"{self.name} line {record[0]}: the quote that opens here joins lines that look like "
                    "separate rows. Set Data.quoting=False if quotes are plain text, "
                    "or Data.quoting=True if this is one cell."
                )
            yield record

    def _holds_rows(self, record: list[str]) -> bool:
        grid, delimiter = self._grid, self._dialect.delimiter
        if any("\n" in cell and '"' in cell for cell in record):
            return False  # That quote was doubled, so a CSV writer made the cell.
        lines = [line.split(delimiter) for line in delimiter.join(record).split("\n") if line]
        if len(lines) < 2 or any(len(cells) < grid.width for cells in lines):
            return False
        tabbed = delimiter == "\t" and all(len(cells) == grid.width for cells in lines)
        if tabbed and not any(grid.seen):
            return True
        for edge in (0, -1):
            values = [cells[edge].strip() for cells in lines]
            if (
                set(values) <= grid.seen[edge]
                or all(map(is_number, values))
                or len(set(values)) < len(values) - 1
                or (tabbed and grid.seen[edge] and not any(" " in value for value in values))
            ):
                return True
        return False
