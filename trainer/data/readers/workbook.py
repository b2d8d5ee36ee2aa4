"""Excel workbooks (.xlsx)."""

import contextlib
import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config import Data
from trainer.data.readers import names
from trainer.data.readers.cells import Row, as_text
from trainer.data.readers.grid import Grid, Record, filled, first_records, named_header
from trainer.data.readers.sources import open_bytes
from trainer.errors import UserError, suggestion

# How Excel stores control characters. A carriage return is dropped, as in text files.
_ESCAPE = re.compile("_x(00[01][0-9A-F])_")


def _typed(value: Any) -> Any:
    if isinstance(value, str) and "_x00" in value:
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    return value


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some writers declare a wrong size, which would cut rows off.
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [_typed(cell) for cell in cells]


class Workbook:
    def __init__(self, file: Path, data: Data) -> None:
        self.name, self._file = file.name, file
        with self._open() as book, warnings.catch_warnings(action="ignore"):
            heads = {sheet.title: first_records(_records(sheet)) for sheet in book.worksheets}
            hidden = {sheet.title for sheet in book.worksheets if sheet.sheet_state != "visible"}
        self._sheet = self._choose_sheet(heads, hidden, data)
        head = heads[self._sheet]
        # A sheet's rows end at their last value, so even them out.
        width = max((len(cells) for _, cells in head), default=0)
        head = [(number, cells + [None] * (width - len(cells))) for number, cells in head]
        self._grid = Grid(head, data, self.name, "row", "Name the extra column, or clear the cell.")
        self.columns, self.has_header = self._grid.columns, self._grid.has_header
        among = f" (of {len(heads)} sheets)" if len(heads) > 1 else ""
        header = "with a header" if self.has_header else "no header"
        self.description = f'xlsx, sheet "{self._sheet}"{among}, {header}'

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        import openpyxl  # Slow to import, and most jobs read no workbook.

        with open_bytes(self._file) as stream:
            content = io.BytesIO(stream.read())
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles, not values.
                book = openpyxl.load_workbook(content, read_only=True, data_only=True, keep_links=False)
            with contextlib.closing(book):
                yield book
        except (
            zipfile.BadZipFile,
            zlib.error,
            LookupError,
            OSError,
            SyntaxError,
            TypeError,
            ValueError,
        ) as error:
            raise UserError(
                f"{self._file} is a zip archive, but not a readable Excel workbook. "
                "Unpack it and name the file inside, or save it again as .xlsx or CSV."
            ) from error

    def _choose_sheet(self, heads: dict[str, list[Record]], hidden: set[str], data: Data) -> str:
        if data.sheet is not None:
            for title in sorted(heads, key=lambda title: title != data.sheet):
                if names.fold(title) == names.fold(data.sheet):
                    return title
            raise UserError(
                f'Data.sheet is "{data.sheet}", but {self.name} has no such sheet. '
                f"{suggestion(data.sheet, heads)}"
            )
        rows = {
            title: [[as_text(cell).strip() for cell in cells] for _, cells in head]
            for title, head in heads.items()
            if head and title not in hidden
        }
        if len(rows) <= 1:
            return next(iter(rows or heads))
        # Beside one table of examples, a few lines of notes are no rival.
        tables = [title for title, head in rows.items() if named_header(head, data) is not None]
        rivals = [
            title for title, head in rows.items() if len(head) > 10 or sum(filled(r) > 1 for r in head) > 3
        ]
        if len(tables) == 1 and set(rivals) <= set(tables):
            return tables[0]
        raise UserError(
            f"{self.name} has several sheets with data: {', '.join(rows)}. Set Data.sheet to one."
        )

    def rows(self, skipped: Counter[str]) -> Iterator[Row]:
        with self._open() as book:
            yield from self._grid.rows(_records(book[self._sheet]), skipped, blank=None)
