"""Files on Google Cloud Storage. local.py has the same functions for a disk.

GCS has no folders, only names with slashes: a folder exists while something is in it.
"""

import contextlib
import fnmatch
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from trainer.errors import UserError
from trainer.storage import local, scratch
from trainer.storage.checksums import Checksum
from trainer.storage.gcs.client import Changed, call, library_retry, not_found_error
from trainer.storage.gcs.transfer import Entry, check_fence, no_bucket_error, receive, send
from trainer.storage.paths import split

T = TypeVar("T")

_buckets_seen: set[str] = set()


def _prefix(folder: str) -> str:
    name = split(folder)[1]
    return f"{name}/" if name else ""


def _list(path: str, prefix: str, **options: Any) -> tuple[list[Any], set[str]]:
    """The objects whose names start with `prefix`, and with a delimiter the sub-folders too."""

    def every_page(bucket: Any, _: str) -> tuple[list[Any], set[str]]:
        listing = bucket.list_blobs(prefix=prefix, retry=library_retry(), **options)
        blobs = list(listing)
        return blobs, listing.prefixes

    try:
        found = call(path, every_page)
    except FileNotFoundError:
        raise no_bucket_error(path) from None
    _buckets_seen.add(split(path)[0])
    return found


def stat(path: str) -> Entry | None:
    bucket, name = split(path)
    blob = call(path, lambda bucket, name: bucket.get_blob(name, retry=None)) if name else None
    if blob is None and bucket not in _buckets_seen:
        is_folder(path)  # A missing bucket and a missing object are both a 404; a listing tells them apart.
    return Entry.of(blob) if blob else None


def entries(folder: str, recursive: bool = True) -> dict[str, Entry]:
    """A folder's files, by relative name."""
    prefix = _prefix(folder)
    blobs, _ = _list(folder, prefix, delimiter=None if recursive else "/")
    # The console and gcsfuse mark folders with empty objects whose names end in a slash.
    return {blob.name.removeprefix(prefix): Entry.of(blob) for blob in blobs if not blob.name.endswith("/")}


def is_folder(path: str) -> bool:
    blobs, _ = _list(path, _prefix(path), max_results=1)
    return bool(blobs) or not _prefix(path)


def exists(path: str) -> bool:
    return stat(path) is not None or is_folder(path)


def list_files(folder: str) -> list[str]:
    return sorted(entries(folder))


def list_names(folder: str) -> list[str]:
    prefix = _prefix(folder)
    blobs, folders = _list(folder, prefix, delimiter="/")
    names = {name.removeprefix(prefix).rstrip("/") for name in folders | {blob.name for blob in blobs}}
    return sorted(names - {""})


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As on a disk, a wildcard crosses no slash and matches no hidden name."""
    if not parts or not pattern:
        return not parts and not pattern
    hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        within = not hidden and (_matches(parts[1:], pattern) or _matches(parts[1:], pattern[1:]))
        return within or _matches(parts, pattern[1:])
    return not hidden and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def glob(pattern: str) -> list[str]:
    name = split(pattern)[1]
    blobs, _ = _list(pattern, re.split(r"[*?[]", name)[0])
    files = (blob for blob in blobs if not blob.name.endswith("/"))
    return sorted(Entry.of(blob).path for blob in files if _matches(blob.name.split("/"), name.split("/")))


def _stat_or_raise(path: str) -> Entry:
    if entry := stat(path):
        return entry
    raise not_found_error(path)


def checksum(path: str) -> Checksum:
    return _stat_or_raise(path).checksum


def retry_if_changed(read: Callable[[], T]) -> T:
    """Repeats a read if another process replaces the object meanwhile."""
    for _ in range(10):
        with contextlib.suppress(Changed):
            return read()
    return read()


def read_versioned(path: str) -> tuple[bytes, int]:
    """An object's content, and the generation that it belongs to."""

    def read() -> tuple[bytes, int]:
        entry = _stat_or_raise(path)
        stream = io.BytesIO()
        receive(entry, stream)
        return stream.getvalue(), entry.generation

    return retry_if_changed(read)


def read_bytes(path: str) -> bytes:
    return read_versioned(path)[0]


def download(entry: Entry, folder: Path, relative: str) -> Path:
    target = folder / relative
    if not target.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{entry.path} has a name that leads out of its folder. Rename or remove it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("w+b") as stream:
        receive(entry, stream)
    return target


@contextlib.contextmanager
def reading(path: str) -> Iterator[Path]:
    with scratch.scratch_folder() as folder:
        yield retry_if_changed(lambda: download(_stat_or_raise(path), folder, path.rpartition("/")[2]))


def read_range(path: str, start: int, stop: int) -> bytes:
    entry = _stat_or_raise(path)
    if entry.gzipped:  # GCS may ignore ranges on a compressed object.
        with reading(path) as file:
            return local.read_range(str(file), start, stop)
    last = min(stop, entry.checksum.size) - 1
    if last < start:
        return b""
    options = {"start": start, "end": last, "raw_download": True, "checksum": None, "retry": None}
    return call(path, lambda bucket, name: bucket.blob(name).download_as_bytes(**options))


def write_bytes(path: str, data: bytes) -> None:
    send(io.BytesIO(data), path)


def upload(file: Path, path: str) -> None:
    with open(file, "rb") as stream:
        send(stream, path)


@contextlib.contextmanager
def writing(path: str) -> Iterator[Path]:
    with scratch.scratch_folder() as folder:
        staged = folder / path.rpartition("/")[2]
        yield staged
        upload(staged, path)


creating = writing


def delete(path: str, if_generation: int | None = None) -> None:
    """Remove one object, if it is there."""
    name = path.split("/", 3)[3]  # With its closing slash, if it marks a folder.

    def attempt(bucket: Any, _: str) -> None:
        if if_generation is None:
            check_fence(path)
        bucket.delete_blob(name, if_generation_match=if_generation, retry=None)

    with contextlib.suppress(FileNotFoundError):
        call(path, attempt)


def remove(path: str) -> None:
    if entry := stat(path):
        delete(entry.path)
    for blob in _list(path, _prefix(path))[0]:
        delete(Entry.of(blob).path)
