"""Excel workbooks (.xlsx)."""

import contextlib
import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config import Data
from trainer.data import column_names, limits
from trainer.data.files.streams import open_bytes
from trainer.data.readers.csv.grid import Grid, Record, count_known_names, filled, take_first_rows
from trainer.errors import UserError, suggestion

# What zipfile and openpyxl raise for an archive that is damaged, encrypted or of something else.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError),
    *(AttributeError, LookupError, OverflowError, TypeError, ValueError),
)
_NEVER_READ = re.compile(
    r"xl/(media|embeddings|pivotCache|model|externalLinks|calcChain|comments|vbaProject)"
)
_ROW_OR_STRING = re.compile(rb"<(\w+:)?(row|si)[ >/]")
_MOST_TAGS = 1_000_000  # In one row, one string, or a part that has neither, such as the styles.
_MOST_STRING_BYTES = 500_000_000


class Workbook(Grid):
    padding = None
    remedy = "Name the extra column, or clear the cell."

    def __init__(self, file: Path, data: Data) -> None:
        self.name = file.name
        self._file = file
        with self._open() as book:
            titles = [sheet.title for sheet in book.worksheets]
            self._sheet = (
                self._find_sheet(book, data) if data.sheet is None else self._match_sheet(data.sheet, titles)
            )
            head = take_first_rows(self._records_of(book[self._sheet]), self.name)
        # A sheet's rows end at their last value.
        width = max(map(len, head.values()), default=0)
        head = {number: cells + [""] * (width - len(cells)) for number, cells in head.items()}
        super().__init__(head, data, f"{self.name} row ")
        among = f" (of {len(titles)} sheets)" if len(titles) > 1 else ""
        self.description = f'xlsx, sheet "{self._sheet}"{among}, {self.description}'

    def _match_sheet(self, wanted: str, titles: list[str]) -> str:
        alike = [title for title in titles if column_names.fold(title) == column_names.fold(wanted)]
        if wanted not in titles and len(alike) != 1:
            raise UserError(f'{self.name} has no Data.sheet "{wanted}". {suggestion(wanted, titles)}')
        return wanted if wanted in titles else alike[0]

    def _find_sheet(self, book: Any, data: Data) -> str:
        """The one visible sheet with data. A few notes beside a table do not count."""
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        heads = {sheet.title: take_first_rows(self._records_of(sheet), self.name) for sheet in visible}
        used = {title: list(head.values()) for title, head in heads.items() if head}
        tables = [title for title, rows in used.items() if any(count_known_names(rows, data))]
        titles = [
            title for title, rows in used.items() if not tables or title in tables or not _is_notes(rows)
        ]
        if len(titles) > 1:
            raise UserError(f"{self.name} has several sheets with data: {', '.join(titles)}. Set Data.sheet.")
        return titles[0] if titles else book.worksheets[0].title

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        import openpyxl  # Slow to import, and most jobs read no workbook.

        warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles, not values.
        with open_bytes(self._file) as stream:
            try:
                self._check_sizes(zipfile.ZipFile(stream))
                yield openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            except _DAMAGE:
                remedy = "Unpack it and name the file inside, or save it again as .xlsx or CSV."
                raise UserError(
                    f"{self._file} is a zip archive, but no readable workbook. {remedy}"
                ) from None

    def _check_sizes(self, archive: zipfile.ZipFile) -> None:
        """openpyxl holds all the strings, and each row or other part whole, however large they are."""
        members = [member for member in archive.infolist() if not _NEVER_READ.match(member.filename)]
        unpacked = sum(member.file_size for member in members)
        limits.check_expansion(unpacked, sum(member.compress_size for member in members), str(self._file))
        for member in members:
            where = f"{self.name}, in {member.filename}"
            if "Strings" in member.filename and member.file_size > _MOST_STRING_BYTES:
                raise UserError(f"{where}: its texts are past the limit of 500 MB. Save it as CSV.")
            if member.file_size <= _MOST_TAGS:
                continue
            length = tags = 0
            with archive.open(member) as stream:
                while block := stream.read(1 << 18):
                    if _ROW_OR_STRING.search(block):
                        length = tags = 0
                    length += len(block)
                    tags += block.count(b"<")
                    if length > limits.RECORD_CHARACTERS or tags > _MOST_TAGS:
                        raise limits.too_long(where)

    def _records_of(self, sheet: Any) -> Iterator[Record]:
        sheet.reset_dimensions()  # Some writers declare a wrong size, which would cut rows off.
        last = 0
        for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
            if cells.count(None) < len(cells):  # Empty rows count only once another row follows.
                yield from ((empty, []) for empty in range(last + 1, number))
                yield number, [_convert_cell(cell) for cell in cells]
                last = number
            elif number - last > limits.BLANK_LINES:
                raise limits.too_blank(f"{self.name} row {last + 1}")

    def records(self) -> Iterator[Record]:
        with self._open() as book:
            yield from self._records_of(book[self._sheet])


def _is_notes(rows: list[list[str]]) -> bool:
    return len(rows) <= 10 and sum(filled(row) > 1 for row in rows) <= 3


def _convert_cell(value: Any) -> Any:
    if isinstance(value, str) and "_x00" in value:  # How Excel stores control characters.
        unescaped = re.sub("_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), value)
        return unescaped.replace("\r\n", "\n")
    is_date = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return value.date() if is_date else value
