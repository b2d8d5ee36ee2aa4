"""Checksums that detect damage, and SHA-256 digests that identify content.

The checksum is CRC32C, which GCS keeps for every object, so a remote file is checked without a download.
"""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple


class Checksum(NamedTuple):
    size: int
    crc32c: str  # In base64, as GCS writes it.


Checksums = dict[str, Checksum]  # by file name
UNKNOWN_CHECKSUM = Checksum(0, "")  # No file has it, not even an empty one.


def stream_checksum(stream: BinaryIO) -> Checksum:
    import google_crc32c

    stream.seek(0)
    crc = google_crc32c.Checksum()
    while block := stream.read(1 << 20):
        crc.update(block)
    return Checksum(stream.tell(), base64.b64encode(crc.digest()).decode())


def file_checksum(path: Path) -> Checksum:
    with path.open("rb") as stream:
        return stream_checksum(stream)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
