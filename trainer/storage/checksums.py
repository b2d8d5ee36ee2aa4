"""Checksums that detect damage, and SHA-256 digests that identify content.

The checksum is CRC32C, which GCS keeps for every object, so a remote file is checked without a download.
"""

import base64
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self


class Checksum(NamedTuple):
    size: int
    crc32c: str  # In base64, as GCS writes it.


Checksums = dict[str, Checksum]  # by file name
UNKNOWN_CHECKSUM = Checksum(0, "")  # No file has it, not even an empty one.
CRC_BYTES = 4
# Two writes within one tick of the file system's clock leave the same timestamp.
TICK_NANOSECONDS = 2 * 10**9


class FileVersion(NamedTuple):
    """Changes with any edit of a file, even one that keeps its size and restores its modification time."""

    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, stat: os.stat_result) -> Self:
        return cls(stat.st_ino, stat.st_size, stat.st_ctime_ns)


def stream_checksum(stream: BinaryIO) -> Checksum:
    import google_crc32c

    stream.seek(0)
    crc = google_crc32c.Checksum()
    while block := stream.read(1 << 20):
        crc.update(block)
    return Checksum(stream.tell(), base64.b64encode(crc.digest()).decode())


def block_checksums(stream: BinaryIO, block_size: int) -> Iterator[bytes]:
    """The CRC32C of each block, from the stream's position on. The last block may be shorter."""
    import google_crc32c

    while block := stream.read(block_size):
        yield google_crc32c.Checksum(block).digest()


def file_checksum(path: Path) -> Checksum:
    with path.open("rb") as stream:
        return stream_checksum(stream)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
