"""CRC32C, chosen because GCS keeps it for every object: a remote file is checked without a download."""

import base64
from pathlib import Path
from typing import BinaryIO, NamedTuple


class Checksum(NamedTuple):
    size: int
    crc32c: str  # In base64, as GCS writes it.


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
