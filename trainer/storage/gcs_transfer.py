"""Moving one object's bytes to and from GCS, with checksums and in bounded memory."""

import contextlib
import functools
import gzip
import mimetypes
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from trainer.errors import UserError
from trainer.storage.checksums import Checksum, stream_checksum
from trainer.storage.gcs_client import Changed, Garbled, back_off, call
from trainer.storage.paths import split

CHUNK_BYTES = 32 << 20
SINGLE_REQUEST_BYTES = 8 << 20  # The library's own limit for an upload in one request.
WRITE_GAP_SECONDS = 1.0  # GCS allows one write a second to an object.

# By folder, a function that raises unless this process still holds the folder's lease. It runs before
# every attempt to write or delete there, so a process that was frozen or cut off cannot harm its successor.
fences: dict[str, Callable[[], None]] = {}

_last_writes: dict[str, float] = {}
_last_writes_lock = threading.Lock()


@dataclass(frozen=True)
class Entry:
    """One generation of an object."""

    path: str
    generation: int
    checksum: Checksum
    gzipped: bool

    @classmethod
    def of(cls, blob: Any) -> "Entry":
        path = f"gs://{blob.bucket.name}/{blob.name}"
        return cls(path, blob.generation, Checksum(blob.size, blob.crc32c), blob.content_encoding == "gzip")


def no_bucket(path: str) -> UserError:
    return UserError(f"The bucket {split(path)[0]} of {path} does not exist. Check its name, or create it.")


def pass_fence(path: str) -> None:
    for folder, confirm in list(fences.items()):
        if path.startswith(folder):
            confirm()


def _await_turn(path: str) -> None:
    if (last := _last_writes.get(path)) is not None:
        time.sleep(max(0, last + WRITE_GAP_SECONDS - time.monotonic()))


def _note_write(path: str) -> None:
    with _last_writes_lock:
        now = time.monotonic()
        for old in [old for old, last in _last_writes.items() if now - last > WRITE_GAP_SECONDS]:
            del _last_writes[old]
        _last_writes[path] = now


def send(stream: BinaryIO, path: str, if_generation: int | None = None) -> int:
    """Upload a stream and return the new generation. `if_generation` 0 means "only if absent"."""
    size, crc32c = stream_checksum(stream)

    def attempt(bucket: Any, name: str) -> int:
        if if_generation is None:  # A conditional write is its own fence.
            pass_fence(path)
        blob = bucket.blob(name, chunk_size=CHUNK_BYTES)
        blob.crc32c = crc32c  # GCS then refuses a garbled upload, and the old object stays.
        kind, encoding = mimetypes.guess_type(name)
        blob.upload_from_file(
            stream,
            rewind=True,
            size=size,
            content_type=None if encoding else kind,
            if_generation_match=if_generation,
            checksum=None,
            # Only the library can repeat one chunk instead of the whole file.
            retry=back_off() if size > SINGLE_REQUEST_BYTES else None,
        )
        return blob.generation

    _await_turn(path)
    try:
        return call(path, attempt)
    except FileNotFoundError:
        raise no_bucket(path) from None
    finally:
        _note_write(path)


def receive(entry: Entry, stream: BinaryIO) -> None:
    """Download into an empty, readable stream. Raises Changed if that generation is gone."""
    if not entry.gzipped:
        _receive_stored(entry, stream)
        return
    # `gcloud storage cp -z` stores a file compressed under its plain name; the checksum is of that form.
    with tempfile.TemporaryFile() as packed:
        _receive_stored(entry, packed)
        packed.seek(0)
        with gzip.open(packed) as unpacked:
            shutil.copyfileobj(unpacked, stream)


def _receive_stored(entry: Entry, stream: BinaryIO) -> None:
    size = entry.checksum.size
    # In ranges, so that a cut stream costs one range. GCS may ignore ranges on a compressed object.
    whole = size <= CHUNK_BYTES or entry.gzipped

    def fetch(start: int, bucket: Any, name: str) -> None:
        stream.seek(start)
        stream.truncate()
        span = {} if whole else {"start": start, "end": min(start + CHUNK_BYTES, size) - 1}
        bucket.blob(name).download_to_file(
            stream, raw_download=True, if_generation_match=entry.generation, checksum=None, retry=None, **span
        )

    def attempt(bucket: Any, name: str) -> None:
        for start in [0] if whole else range(0, size, CHUNK_BYTES):
            call(entry.path, functools.partial(fetch, start))
        if stream_checksum(stream) != entry.checksum:
            raise Garbled("the download fails its checksum")

    with contextlib.suppress(FileNotFoundError):
        return call(entry.path, attempt)
    raise Changed(f"{entry.path} was removed by another process.")
