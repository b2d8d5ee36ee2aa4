"""CSV, TSV and plain text with a text a line."""

import dataclasses
import itertools
from collections.abc import Iterator

import more_itertools

from trainer.config import Data
from trainer.data import column_names
from trainer.data.readers.cells import is_number
from trainer.data.readers.csv.dialect import (
    ONE_COLUMN,
    SEPARATOR_HINT,
    STANDARD,
    detect_delimiter,
    detect_quoting,
)
from trainer.data.readers.csv.grid import Grid, Record, take_first_rows
from trainer.data.readers.text import TextFile
from trainer.errors import UserError


class Delimited(Grid):
    remedy = "Put quotes round a text with a delimiter or line break, or set Data.delimiter or Data.quoting."

    def __init__(self, text: TextFile, data: Data) -> None:
        self.name = text.name
        self._text = text
        if text.head[0].startswith("```") and data.delimiter != "":
            raise UserError(f"{self.name} starts with a Markdown code fence. Remove the lines with ```.")
        dialect = detect_delimiter(text, data)
        named = data.header or (data.header is None and column_names.is_chosen(text.head[0].strip('"'), data))
        if dialect.delimiter == ONE_COLUMN and not named and not text.named_as_table:
            # Plain text: quotes are part of it, and its first line is a text like the others.
            data = dataclasses.replace(data, header=False, quoting=bool(data.quoting))
        quoting = detect_quoting(text, dialect, data.quoting)
        self._dialect = dialect._replace(quoting=quoting)
        self._may_merge = False
        super().__init__(take_first_rows(self.records(), self.name), data, f"{self.name} line ")
        self._may_merge = quoting == STANDARD and data.quoting is None and len(self.columns) > 1
        self.decimal_commas |= dialect.delimiter == ";"
        self.description = f"{dialect.layout()}, {text.encoding}, {quoting}, {self.description}"

    def records(self) -> Iterator[Record]:
        lines = more_itertools.rstrip(self._text.lines(), lambda line: not line.strip())
        first = next(lines)
        lines = itertools.chain(["" if SEPARATOR_HINT.fullmatch(first) else first], lines)
        records = self._dialect.records(lines, self.name)
        return map(self._check_not_merged, records) if self._may_merge else records

    def _check_not_merged(self, record: Record) -> Record:
        """Refuses rows that two stray quotes have joined into one cell, which is still valid CSV.

        A doubled quote inside the cell shows that a CSV writer quoted it on purpose.
        """
        delimiter = self._dialect.delimiter
        joined = delimiter.join(record[1])
        if "\n" not in joined or any("\n" in cell and '"' in cell for cell in record[1]):
            return record
        rows = [line.split(delimiter, 1000) for line in joined.split("\n", 1000)[:1000] if line]
        ends = [({row[edge].strip() for row in rows}, self.labels[edge]) for edge in (0, -1)]
        has_labels = any(
            end <= labels or all(map(is_number, end)) or len(end) < len(rows) - 1 for end, labels in ends
        )
        tabbed = delimiter == "\t" and max(map(len, rows)) == len(self.columns)
        tabbed = tabbed and not (any(self.labels) and any(" " in row[0] and " " in row[-1] for row in rows))
        if len(rows) > 1 and min(map(len, rows)) >= len(self.columns) and (has_labels or tabbed):
            raise UserError(
                f"{self.name} line {record[0]}: the quote that opens here joins lines that look like rows. "
                "Set Data.quoting=False if quotes are plain text, or Data.quoting=True if this is one cell."
            )
        return record
