"""Text files, line by line."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trainer.config import Data
from trainer.data.readers import limits
from trainer.data.readers.encoding import detect_encoding, undecodable_line
from trainer.data.readers.sources import container, open_bytes, source_files
from trainer.errors import UserError


class TextFile:
    def __init__(self, file: Path, data: Data, name: str | None = None) -> None:
        self.file = file
        self.name = name or file.name
        self.encoding = detect_encoding(file, data.encoding)

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        with open_bytes(self.file) as stream:
            try:
                yield io.TextIOWrapper(stream, self.encoding, newline=None)
            except UnicodeError as error:
                raise UserError(
                    f"{self.name} line {undecodable_line(self.file, self.encoding)} is not {self.encoding} "
                    "text. Save the file as UTF-8, or set Data.encoding to the one it has."
                ) from error

    def chunks(self) -> Iterator[str]:
        """The text in pieces, with every line ending as \\n."""
        with self.open() as stream:
            chunk = stream.read(1 << 18).lstrip("\ufeff")
            while chunk:
                yield chunk
                chunk = stream.read(1 << 18)

    def lines(self) -> Iterator[str]:
        """Lines without their endings. Unlike `splitlines`, U+0085 and U+2028 end no line."""
        count, length = 0, 0
        unfinished: list[str] = []
        for chunk in self.chunks():
            lines = chunk.split("\n")
            unfinished.append(lines[0])
            length += len(lines[0])
            if length > limits.RECORD_CHARACTERS:
                raise limits.too_long(f"{self.name} line {count + 1}")
            if len(lines) > 1:
                lines[0] = "".join(unfinished)
                unfinished = [lines.pop()]
                count, length = count + len(lines), len(unfinished[0])
                if "\ufeff" in chunk:  # Joined files keep each one's byte-order mark.
                    lines = [line.lstrip("\ufeff") for line in lines]
                yield from lines
        if length:
            yield "".join(unfinished)

    def head(self) -> list[str]:
        """The first lines, enough to recognise a layout by."""
        lines: list[str] = []
        filled = length = 0
        for line in self.lines():
            lines.append(line)
            filled, length = filled + bool(line), length + len(line) + 1
            if filled >= limits.SAMPLE_ROWS or (length > limits.SAMPLE_CHARACTERS and filled >= 3):
                break
        return lines


def read_lines(path: str, data: Data) -> Iterator[tuple[str, str]]:
    """Each line without its ending, blank ones included, and where it is."""
    for file in source_files(path):
        if container(file) in ("parquet", "xlsx"):
            raise UserError(f"{file} is a table, but plain text is needed here. Save it with a text a line.")
        text = TextFile(file, data)
        for number, line in enumerate(text.lines(), 1):
            yield line, f"{text.name} line {number}"
