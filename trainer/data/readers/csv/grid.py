"""Rows of cells as a table, for CSV files and Excel sheets: where its header is, and which rows are data."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.config import Data
from trainer.data import column_names, limits
from trainer.data.readers.cells import as_text, is_categorical, is_number, is_numeric, short_repr
from trainer.data.readers.part import LocatedCells, Part, take_head
from trainer.errors import UserError

Rows = list[list[str]]  # A table's first rows that are not empty, as stripped texts.
Record = tuple[int, list[Any]]  # The line or row number, and the cells.

_TOTALS = frozenset({"Total", "TOTAL", "Totals", "Total:", "Grand Total", "Grand total", "Sum"})
_DECIMAL_COMMA = re.compile(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)")


def filled(row: list[str]) -> int:
    return len(row) - row.count("")


def column(rows: Rows, index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row) and row[index]]


def _is_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 4 and cell[-1:] not in (".", "!") and not is_number(cell)


def count_known_names(rows: Rows, data: Data) -> list[int]:
    """How many known column names each early row holds. A label such as "question" occurs again below."""
    counts = []
    for at, row in enumerate(rows[:20]):
        known = [index for index, cell in enumerate(row) if column_names.is_known(cell, data)]
        below = [other for other in rows[at:] if known and set(other) != set(row)]
        count = sum(row[index] not in column(below, index) for index in known)
        counts.append(count if count > 1 or filled(row) - sum(map(_is_name, filter(None, row))) < 2 else 0)
    return counts or [0]


def find_header(rows: Rows, numbers: list[int], data: Data, place: str) -> int | None:
    """The position of the header among the rows, whose line numbers are given. None if there is none."""
    if data.header is False:
        return None
    if not isinstance(data.header, bool | None):
        if data.header not in numbers:
            raise UserError(f"Data.header is {data.header}, but {place}{data.header} holds no column names.")
        return numbers.index(data.header)
    known = count_known_names(rows, data)
    usual = max(statistics.multimode(map(filled, rows)))
    # A title ends at the first row of several cells, or at an empty line if it has several itself.
    first_wide = next((at for at, row in enumerate(rows[:20]) if filled(row) >= min(usual, 2)), 0)
    below_gap = [at for at in range(1, min(len(rows) - 1, 20)) if numbers[at] > numbers[at - 1] + 1]
    if data.header:
        # A line of one cell cannot head a table of several, so the table starts below it.
        return first_wide if known[first_wide] > 1 or first_wide in below_gap else 0
    if known[first_wide] and any(column_names.is_chosen(cell, data) for cell in rows[first_wide]):
        return first_wide
    starts = [
        at
        for at in (*reversed([at for at in below_gap if at < 6]), first_wide, 0)
        if (usual > 1 or not at) and all(map(_is_name, rows[at]))
    ]
    starts = [at for at in starts if known[at] or _is_header(rows[at], rows[at + 1 :])]
    start = known.index(max(known)) if max(known) > 1 else next(iter(starts), 0)
    verdict = known[start] > 1 or start in starts or _is_header(rows[0], rows[1:])
    wide_above = [row for row in rows[:start] if filled(row) >= max(usual, 2)]
    if verdict is None or not _are_titles(wide_above, rows[start], rows[start + 1 :], start in below_gap):
        problem = f"{place}{numbers[start]}: {short_repr(rows[start])} could be column names or an example"
        below_title = (
            f", Data.header={numbers[start]} if the lines above this one are a title" if start else ""
        )
        raise UserError(
            f"{problem}. Set Data.header=True if the table starts with names{below_title}, "
            "or Data.header=False."
        )
    return start if verdict else None


def _are_titles(above: Rows, header: list[str], body: Rows, has_gap: bool) -> bool:
    """Whether rows as wide as the table can be left out above its header, with no example among them."""
    if not above:
        return True
    if any(_fit_labels(header, body)) or any(_is_example(row, body) for row in above):
        return False
    are_unlike_rows = all(row[0].endswith(":") or not all(_fit_labels(row, body)) for row in above)
    return are_unlike_rows and (has_gap or len(above) == 1 or all(row[0].endswith(":") for row in above))


def _pair_with_columns(row: list[str], body: Rows) -> list[tuple[str, list[str]]]:
    """Each cell that is not empty, with the values below it."""
    return [(cell, column(body, index)) for index, cell in enumerate(row) if cell]


def _fit_labels(row: list[str], body: Rows) -> list[bool]:
    """For each cell above a column of labels or numbers, whether it could be one of them."""
    return [
        cell in values or is_number(cell)
        for cell, values in _pair_with_columns(row, body)
        if values and (is_categorical(values) or is_numeric(values))
    ]


def _is_example(row: list[str], body: Rows) -> bool:
    """Whether a row holds a sentence or a label, and no cell that is out of place, as a title's are."""
    cells = _pair_with_columns(row, body)
    return all(_fit_labels(row, body)) and any(
        cell in values or cell.count(" ") > 3 or cell[-1] in ".!?" for cell, values in cells
    )


def _is_header(row: list[str], below: Rows) -> bool | None:
    """Whether an unfamiliar row differs from those below it as a header does. None when unclear."""
    body = [other for other in below if other != row]
    cells = _pair_with_columns(row, body)
    above_numbers = [cell for cell, values in cells if is_numeric(values)]
    above_texts = [(cell, values) for cell, values in cells if values and not is_numeric(values)]
    heads = [cell for cell, _ in cells]
    if len(heads) > 1 and heads == [str(index) for index in range(len(heads))]:
        return bool(above_texts)  # A data frame's default names.
    if any(map(is_number, above_numbers)) or any(cell in values for cell, values in cells):
        return False
    if any(cell.upper() not in ("NA", "N/A", "NAN") for cell in above_numbers):
        return True
    named = all(map(_is_name, heads))
    terse = named and any(
        statistics.median(value.count(" ") for value in values) >= cell.count(" ") + 2
        or statistics.median(map(len, values)) >= 2 * len(cell) + 4
        for cell, values in above_texts
    )
    single_words = terse and " " not in "".join(heads)
    # A first label that no other row has is a column name only if all other labels do repeat.
    rarest = [min(Counter(values).values()) for _, values in above_texts if is_categorical(values)]
    unlike_labels = max(rarest, default=0) >= (2 if named else 5)
    if (named and unlike_labels) or (single_words and len(heads) > 1):
        return True
    unclear = single_words if max(map(filled, [row, *body])) == 1 else terse or unlike_labels
    return None if unclear else False


def _strip_cells(cells: list[Any]) -> list[str]:
    return [as_text(cell).strip() for cell in cells]


def _used_width(texts: list[str]) -> int:
    return max((index + 1 for index, text in enumerate(texts) if text), default=0)


def take_first_rows(records: Iterable[Record], name: str) -> dict[int, list[str]]:
    """The first records that are not empty, by their number."""
    texts = ((number, _strip_cells(cells[: limits.COLUMNS + 1])) for number, cells in records)
    head = dict(take_head(texts, lambda record: sum(map(len, record[1]))))
    if any(len(row) > limits.COLUMNS for row in head.values()):
        raise limits.too_wide(name)
    return head


class Grid(Part):
    """Infers a table's header and width from its first rows, and checks every row against them."""

    padding: str | None = ""  # For the cells that a short row lacks.
    remedy: str  # For a row of the wrong width.

    def __init__(self, head: dict[int, list[str]], data: Data, where_prefix: str) -> None:
        if not head:
            raise UserError(f"{self.name} holds no rows. Save or export the data again.")
        self._data = data
        self._where_prefix = where_prefix
        position = find_header(list(head.values()), list(head), data, where_prefix)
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
        used = max(map(_used_width, body), default=0)
        if not header:
            width = min(used, statistics.mode(map(len, body[1:]))) if len(body) > 2 else used
            return [str(index) for index in range(width)]
        row_names = {row[0] for row in body if len(row) == len(header) + 1 and row[0].isdigit() and row[-1]}
        if len(row_names) == len(body) > 1:
            return ["", *header]  # R writes row numbers without a name above them.
        return header[: max(_used_width(header), used)]

    def records(self) -> Iterator[Record]:
        raise NotImplementedError

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[LocatedCells]:
        width = len(self.columns)
        # Only these first cells can begin a row that is no example, so the others take the quick path.
        special = {name.lower() for name in ("", *_TOTALS, *self._header, *column_names.ANY_TEXT)}
        # A possible row of totals. It is skipped only if it turns out to be last.
        held: list[LocatedCells] = []
        for number, cells in self.records():
            where = f"{self._where_prefix}{number}"
            is_plain = len(cells) == width and as_text(cells[0]).strip().lower() not in special
            if is_plain and number > self._header_number and not held:
                yield cells, where
            elif not any(texts := _strip_cells(cells)) and number > self._header_number and not held:
                yield None, where
            elif not any(texts) or number < self._header_number:
                skipped["title lines" if any(texts) else "empty rows"] += 1
            elif number == self._header_number:
                continue
            elif texts == self._header and not keep_all:
                skipped["repeated headers"] += 1
            else:
                self._check_row(texts, where)
                yield from held
                held = [((cells + [self.padding] * width)[:width], where)]
                if keep_all or not self._is_totals(texts):
                    yield held.pop()
        skipped.update(["totals rows"] * len(held))

    def _check_row(self, texts: list[str], where: str) -> None:
        """Accepts a short row, since editors drop trailing empty cells, unless it lacks the text column."""
        if _used_width(texts) > len(self.columns) or (
            len(texts) <= self._text_index and self.padding is not None
        ):
            problem = f"has {_used_width(texts)} cell(s), but the table has {len(self.columns)} column(s)"
            raise UserError(f"{where} {problem}: {short_repr(texts)}. {self.remedy}")
        folded = {column_names.fold(text[:300]) for text in texts if text}
        others = folded - {column_names.fold(name) for name in self._header}
        has_names = len(others) < len(folded) > 1 and all(
            column_names.is_known(text, self._data) for text in others
        )
        if has_names and texts != self._header and self._data.header is None:
            raise UserError(
                f"{where} is a second header, {short_repr(texts)}. "
                f"Give each table a file, or set Data.header={self._header_number} if this row is an example."
            )

    def _is_totals(self, texts: list[str]) -> bool:
        others = zip(texts[1:], self.labels[1:], strict=False)
        are_sums = all(is_number(cell) and cell not in labels for cell, labels in others if cell)
        return texts[0] in _TOTALS and len(self.columns) > 1 and are_sums
