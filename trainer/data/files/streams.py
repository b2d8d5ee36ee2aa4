"""From a file to its bytes, and to the kind of file that they show."""

import contextlib
import functools
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import google_crc32c

from trainer.data import limits
from trainer.errors import UserError
from trainer.storage.checksums import FileVersion

_UNSUPPORTED = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as a plain .xlsx or as CSV",
    rb"%PDF-|\{\\rtf": "a PDF or rich text. Save it as plain text",
    rb"BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar[ \0]": "an archive other than gzip. Unpack it",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}

IN_MEMORY_KEY = "rows from Python, format"
_SIGNATURES = {
    "parquet": (b"PAR1\x15",),
    "xlsx": (b"PK\x03\x04",),
    "arrow": (b"ARROW1", b"\xff\xff\xff\xff"),
    "in_memory": (f'{{"{IN_MEMORY_KEY}"'.encode(),),
}
_GZIP = b"\x1f\x8b"
_TABLE_EXTENSION = re.compile(r"\.(csv|tsv|json|jsonl|ndjson|parquet|arrow|feather|xlsx|tfrecords?)")


def extension(file: PurePath) -> str:
    return os.path.splitext(file.name.lower().removesuffix(".gz"))[1]


def has_table_extension(file: PurePath) -> bool:
    return _TABLE_EXTENSION.fullmatch(extension(file)) is not None


def tfrecord_checksum(content: bytes) -> bytes:
    """The masked CRC-32C that follows a record's length, and again its content."""
    checksum = google_crc32c.value(content)
    masked = ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32
    return masked.to_bytes(4, "little")


def _starts_a_tfrecord(start: bytes) -> bool:
    """The format has no signature, but starts with a length and its checksum."""
    return start[8:12] == tfrecord_checksum(start[:8])


@functools.lru_cache(maxsize=4096)
def _check_expansion(file: Path, version: FileVersion) -> None:
    """Detects a decompression bomb in a quick first pass, since parsing one could take hours."""
    with file.open("rb") as packed, gzip.GzipFile(fileobj=packed) as stream:
        packed_start = unpacked = 0
        while block := stream.read(1 << 20):
            unpacked += len(block)
            if unpacked > limits.EXPANDED_BYTES:
                limits.check_expansion(unpacked, packed.tell() - packed_start, str(file))
                packed_start = packed.tell()
                unpacked = 0


@contextlib.contextmanager
def open_bytes(file: Path) -> Iterator[Any]:
    """The file's content, unpacked when it is gzip, whatever its name."""
    try:
        with file.open("rb") as stream:
            start = stream.peek(12)
            # The length of a TFRecord's first record may begin with the two bytes that mark gzip.
            if start.startswith(_GZIP) and not _starts_a_tfrecord(start):
                _check_expansion(file, FileVersion.of(file.stat()))
                yield gzip.GzipFile(fileobj=stream)
            else:
                yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{file} is a damaged or cut-off gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error}). Check its permissions, or copy it.") from error


def detect_format(file: Path) -> str:
    """The format that a file's first bytes show, or "text". The extension decides for damaged files."""
    with open_bytes(file) as stream:
        start = stream.read(512)
    if _starts_a_tfrecord(start):
        return "tfrecord"
    for signature, problem in _UNSUPPORTED.items():
        if re.match(signature, start, re.DOTALL):
            raise UserError(f"{file} is {problem}.")
    for kind, signatures in _SIGNATURES.items():
        if start.startswith(signatures):
            return kind
    by_name = re.match(r"\.(tfrecord|arrow)", extension(file))
    return by_name[1] if by_name and start else "text"
