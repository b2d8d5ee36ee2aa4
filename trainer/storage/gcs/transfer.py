"""Moving one object's bytes to and from GCS, with checksums and in bounded memory."""

import contextlib
import gzip
import mimetypes
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from google.api_core import exceptions as api

from trainer.errors import Interrupted, UserError
from trainer.storage.checksums import Checksum, stream_checksum
from trainer.storage.gcs.client import Changed, ChecksumMismatch, call, library_retry
from trainer.storage.paths import split

CHUNK_BYTES = 32 << 20
SINGLE_REQUEST_BYTES = 8 << 20  # The library's own limit for an upload in one request.
WRITE_GAP_SECONDS = 1.0  # GCS allows one write a second to an object.
MAX_SESSIONS = 5  # Attempts are counted, since a large upload may outlast any time limit.

# Fencing: each folder's function raises unless this process still holds its lease. It runs before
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


class _SessionLost(Exception):
    """An upload in chunks cannot go on. A new one may work, but the library never opens it."""


def no_bucket_error(path: str) -> UserError:
    return UserError(f"The bucket {split(path)[0]} of {path} does not exist. Check its name, or create it.")


def check_fence(path: str) -> None:
    for folder, confirm in list(fences.items()):
        if path.startswith(folder):
            confirm()


def _wait_for_rate_limit(path: str) -> None:
    if (last := _last_writes.get(path)) is not None:
        time.sleep(max(0, last + WRITE_GAP_SECONDS - time.monotonic()))


def _record_write_time(path: str) -> None:
    with _last_writes_lock:
        now = time.monotonic()
        for old in [old for old, last in _last_writes.items() if now - last > WRITE_GAP_SECONDS]:
            del _last_writes[old]
        _last_writes[path] = now


@contextlib.contextmanager
def _upload_session() -> Iterator[None]:
    try:
        yield
    except api.GoogleAPICallError as error:
        # A session opens with a POST, where 404 means that there is no such bucket. Chunks are PUTs.
        about_a_chunk = error.response is not None and error.response.request.method == "PUT"
        # 404 and 410: GCS has dropped the session. 308: it stored nothing of the first chunk.
        if about_a_chunk and error.code in (308, 404, 410):
            raise _SessionLost(f"its session was answered with {error.code}") from error
        raise
    except ValueError as error:  # The library cannot go on from a chunk that GCS stored only part of.
        raise _SessionLost(str(error)) from error


def send(stream: BinaryIO, path: str, if_generation: int | None = None) -> int:
    """Upload a stream and return the new generation. `if_generation` 0 means "only if absent"."""
    size, crc32c = stream_checksum(stream)
    in_chunks = size > SINGLE_REQUEST_BYTES

    def attempt(bucket: Any, name: str) -> int:
        if if_generation is None:  # A conditional write needs no fence, since GCS checks it.
            check_fence(path)
        blob = bucket.blob(name, chunk_size=CHUNK_BYTES)
        blob.crc32c = crc32c  # GCS then refuses a corrupt upload, and the old object stays.
        kind, encoding = mimetypes.guess_type(name)
        with _upload_session() if in_chunks else contextlib.nullcontext():
            blob.upload_from_file(
                stream,
                rewind=True,
                size=size,
                content_type=None if encoding else kind,
                if_generation_match=if_generation,
                checksum=None,
                retry=library_retry() if in_chunks else None,
            )
        return blob.generation

    _wait_for_rate_limit(path)
    try:
        for _ in range(MAX_SESSIONS - 1):
            with contextlib.suppress(_SessionLost):
                return call(path, attempt)
        return call(path, attempt)
    except _SessionLost as error:
        raise Interrupted(
            f"Cloud Storage lost the upload of {path} {MAX_SESSIONS} times: {error}. "
            "Run the same command again to resume."
        ) from error
    except FileNotFoundError:
        raise no_bucket_error(path) from None
    finally:
        _record_write_time(path)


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
    # GCS may ignore ranges on a compressed object.
    in_chunks = entry.checksum.size > CHUNK_BYTES and not entry.gzipped

    def attempt(bucket: Any, name: str) -> None:
        stream.seek(0)
        stream.truncate()
        bucket.blob(name, chunk_size=CHUNK_BYTES if in_chunks else None).download_to_file(
            stream,
            raw_download=True,
            if_generation_match=entry.generation,
            checksum=None,
            retry=library_retry() if in_chunks else None,
        )
        # The library checks no download that came in chunks.
        if stream_checksum(stream) != entry.checksum:
            raise ChecksumMismatch("the download fails its checksum")

    with contextlib.suppress(FileNotFoundError):
        return call(entry.path, attempt)
    raise Changed(f"{entry.path} was removed by another process.")
