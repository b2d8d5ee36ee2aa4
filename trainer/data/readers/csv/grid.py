"""Rows of cells as a table: what delimited files and sheets share."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.config import Data
from trainer.data import column_names, limits
from trainer.data.readers.cells import as_text, is_categorical, is_number, is_numeric, shorten
from trainer.data.readers.csv.header import column, find_header
from trainer.data.readers.part import Located, Part, first_few
from trainer.errors import UserError

Record = tuple[int, list[Any]]  # The line or row number, and the cells.

_TOTALS = frozenset({"Total", "TOTAL", "Totals", "Total:", "Grand Total", "Grand total", "Sum"})
_DECIMAL_COMMA = re.compile(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)")


def _texts(cells: list[Any]) -> list[str]:
    return [as_text(cell).strip() for cell in cells]


def _extent(texts: list[str]) -> int:
    return max((index + 1 for index, text in enumerate(texts) if text), default=0)


def first_rows(records: Iterable[Record], name: str) -> dict[int, list[str]]:
    """The first records that are not empty, by their number."""
    texts = ((number, _texts(cells[: limits.COLUMNS + 1])) for number, cells in records)
    head = dict(first_few(texts, lambda record: sum(map(len, record[1]))))
    if any(len(row) > limits.COLUMNS for row in head.values()):
        raise limits.too_wide(name)
    return head


class Grid(Part):
    """A table's shape, worked out from its first rows and then held against all of them."""

    filler: str | None = ""  # For the cells that a short row lacks.
    remedy: str  # For a row of the wrong width.

    def __init__(self, head: dict[int, list[str]], data: Data, place: str) -> None:
        if not head:
            raise UserError(f"{self.name} holds no rows. Save or export the data again.")
        self._data = data
        self._place = place
        position = find_header(list(head.values()), list(head), data, place)
        self.has_header = position is not None
        self.description = "with a header" if self.has_header else "no header"
        self._header_number = 0 if position is None else list(head)[position]
        self._header = head.get(self._header_number, [])
        body = [row for number, row in head.items() if number > self._header_number]
        self.columns = self._column_names(body)
        body = [row for row in body if row[0] not in _TOTALS]
        columns = [column(body, index) for index in range(len(self.columns))]
        self.labels = [frozenset(values if is_categorical(values) else ()) for values in columns]
        self._text_index = columns.index(max(columns, key=lambda values: sum(map(len, values))))
        self.decimal_commas = any(any(map(_DECIMAL_COMMA.fullmatch, x)) for x in filter(is_numeric, columns))

    def _column_names(self, body: list[list[str]]) -> list[str]:
        header = self._header
        used = max(map(_extent, body), default=0)
        if not header:
            width = min(used, statistics.mode(map(len, body[1:]))) if len(body) > 2 else used
            return [str(index) for index in range(width)]
        row_names = {row[0] for row in body if len(row) == len(header) + 1 and row[0].isdigit() and row[-1]}
        if len(row_names) == len(body) > 1:
            return ["", *header]  # R writes row numbers without a name above them.
        return header[: max(_extent(header), used)]

    def records(self) -> Iterator[Record]:
        raise NotImplementedError

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[Located]:
        width = len(self.columns)
        # Only these first cells can begin a row that is no example, so the others take the quick path.
        special = {name.lower() for name in ("", *_TOTALS, *self._header, *column_names.ANY_TEXT)}
        held: list[Located] = []  # A row of totals, which it is only if no example follows.
        for number, cells in self.records():
            where = f"{self._place}{number}"
            is_plain = len(cells) == width and as_text(cells[0]).strip().lower() not in special
            if is_plain and number > self._header_number and not held:
                yield cells, where
            elif not any(texts := _texts(cells)) and number > self._header_number and not held:
                yield None, where
            elif not any(texts) or number < self._header_number:
                skipped["title lines" if any(texts) else "empty rows"] += 1
            elif number == self._header_number:
                continue
            elif texts == self._header and not keep_all:
                skipped["repeated headers"] += 1
            else:
                self._check(texts, where)
                yield from held
                held = [((cells + [self.filler] * width)[:width], where)]
                if keep_all or not self._is_totals(texts):
                    yield held.pop()
        skipped.update(["totals rows"] * len(held))

    def _check(self, texts: list[str], where: str) -> None:
        """Editors drop empty cells at a line's end. But a line without its text is broken."""
        if _extent(texts) > len(self.columns) or (len(texts) <= self._text_index and self.filler is not None):
            problem = f"has {_extent(texts)} cell(s), but the table has {len(self.columns)} column(s)"
            raise UserError(f"{where} {problem}: {shorten(texts)}. {self.remedy}")
        folded = {column_names.fold(text[:300]) for text in texts if text}
        others = folded - {column_names.fold(name) for name in self._header}
        has_names = len(others) < len(folded) > 1 and all(
            column_names.is_known(text, self._data) for text in others
        )
        if has_names and texts != self._header and self._data.header is None:
            raise UserError(
                f"{where} is a second header, {shorten(texts)}. "
                f"Give each table a file, or set Data.header={self._header_number} if this row is an example."
            )

    def _is_totals(self, texts: list[str]) -> bool:
        others = zip(texts[1:], self.labels[1:], strict=False)
        are_sums = all(is_number(cell) and cell not in labels for cell, labels in others if cell)
        return texts[0] in _TOTALS and len(self.columns) > 1 and are_sums
