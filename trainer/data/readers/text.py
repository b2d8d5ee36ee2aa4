"""Text files: decoded, and cut into lines."""

import codecs
import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trainer.config import Data
from trainer.data import limits
from trainer.data.files.sources import source_files
from trainer.data.files.streams import detect_format, extension, open_bytes
from trainer.data.readers.part import take_head
from trainer.errors import UserError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODABLE = "\udfff"  # A lone surrogate. Unlike U+FFFD, it cannot occur in decoded text.
_MARK_UNDECODABLE = "trainer.mark_undecodable"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class TextFile:
    def __init__(self, file: Path, data: Data, name: str | None = None) -> None:
        self.file = file
        self.name = name or file.name
        self.named_as_table = extension(file) in (".csv", ".tsv")
        with open_bytes(file) as stream:
            start = stream.read(1024)
        marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
        # A byte-order mark wins over the setting, which may be meant for another of the job's files.
        self.encoding = marked or data.encoding or "utf-8"
        # English in UTF-16 is also valid UTF-8, with a zero beside each letter. A stray zero is text.
        if not (marked or data.encoding) and start.count(b"\0") > max(2, len(start) // 50):
            number = start.count(b"\n", 0, start.index(b"\0")) + 1
            raise UserError(
                f"{self.name} line {number} is not text in UTF-8: it has zero bytes. Save the file as "
                'UTF-8, or set Data.encoding: "utf-16-le" if it is that, or "utf-8" if the zeros are meant.'
            )

    @contextlib.contextmanager
    def open(self, errors: str = "strict") -> Iterator[TextIO]:
        """The text, with every line ending as \\n."""
        with open_bytes(self.file) as stream:
            try:
                decoded = io.TextIOWrapper(stream, self.encoding, errors)
            except (LookupError, ValueError):
                raise UserError(f'Data.encoding "{self.encoding}" is no encoding. Try "cp1252".') from None
            try:
                yield decoded
            except UnicodeError as error:
                lines = enumerate(self.lines(_MARK_UNDECODABLE) if errors == "strict" else (), 1)
                number = next((number for number, line in lines if _UNDECODABLE in line), 1)
                remedy = 'Repair that line, or set Data.encoding to that of the file, such as "cp1252".'
                raise UserError(f"{self.name} line {number} is not {self.encoding} text. {remedy}") from error

    def start(self, length: int = 1 << 18) -> str:
        with self.open() as stream:
            return stream.read(length).lstrip("\ufeff")

    def _chunks(self, errors: str = "strict") -> Iterator[str]:
        """Many whole lines at a time, so that the limits cost little to check."""
        count = last_filled = blank_length = 0
        with self.open(errors) as stream:
            while chunk := stream.read(1 << 16) + stream.readline(limits.RECORD_CHARACTERS + 1):
                chunk = chunk.removesuffix("\n")
                count += chunk.count("\n") + 1
                if len(chunk.rpartition("\n")[2]) > limits.RECORD_CHARACTERS:
                    raise limits.too_long(f"{self.name} line {count}")
                blank_length += len(chunk)
                if chunk.strip(' \t\n,;|"'):
                    last_filled = count
                    blank_length = 0
                if count - last_filled > limits.BLANK_LINES or blank_length > limits.RECORD_CHARACTERS:
                    raise limits.too_blank(f"{self.name} near line {last_filled + 1}")
                yield chunk

    def holds(self, part: str) -> bool:
        return any(part in chunk for chunk in self._chunks())

    def lines(self, errors: str = "strict") -> Iterator[str]:
        """Lines without their endings. Unlike `splitlines`, U+0085 and U+2028 end no line."""
        for chunk in self._chunks(errors):
            lines = chunk.split("\n")
            # Joined files keep each one's byte-order mark.
            yield from [line.lstrip("\ufeff") for line in lines] if "\ufeff" in chunk else lines

    @functools.cached_property
    def head(self) -> list[str]:
        return take_head(self.lines(), lambda line: len(line.strip()))


def read_lines(path: str, data: Data) -> Iterator[tuple[str, str]]:
    """Each line without its ending, blank ones included, and where it is."""
    for file in source_files(path):
        if detect_format(file) != "text":
            raise UserError(f"{file} is a table, but plain text is needed here. Save it with a text a line.")
        text = TextFile(file, data)
        for number, line in enumerate(text.lines(), 1):
            yield line, f"{text.name} line {number}"
