"""File operations, each passed to the local or the GCS implementation."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from trainer.storage import local
from trainer.storage.checksums import Checksum
from trainer.storage.paths import is_remote, refuse_other_schemes
from trainer.storage.write_errors import naming


def _backend(path: str) -> ModuleType:
    if is_remote(path):
        from trainer.storage.gcs import objects

        return objects
    return local


def _disk_for(path: str) -> str:
    """The path that a disk-full error should name. A remote file passes through the temporary folder."""
    return tempfile.gettempdir() if is_remote(path) else path


def exists(path: str) -> bool:
    return _backend(path).exists(path)


def is_folder(path: str) -> bool:
    return _backend(path).is_folder(path)


def list_files(folder: str) -> list[str]:
    """Every file at any depth, relative and sorted. An absent folder has none."""
    return _backend(folder).list_files(folder)


def list_names(folder: str) -> list[str]:
    """The files and folders directly in a folder, sorted."""
    return _backend(folder).list_names(folder)


def glob(pattern: str) -> list[str]:
    """The files that match, sorted. `*` stays within a folder, and `**` spans any number."""
    return _backend(pattern).glob(pattern)


def checksum(path: str) -> Checksum:
    """A file's size and CRC32C: from GCS's records, or read once for each version of a local file."""
    return _backend(path).checksum(path)


def read_bytes(path: str) -> bytes:
    """Raises FileNotFoundError when the file is absent."""
    return _backend(path).read_bytes(path)


@contextlib.contextmanager
def reading(path: str) -> Iterator[Path]:
    """Yields a local path to the file. A gs:// file is downloaded, and deleted after the block."""
    with naming(_disk_for(path)), _backend(path).reading(path) as file:
        yield file


def read_head(path: str) -> bytes | None:
    """A file's first MiB. None for anything else, such as a folder, a pipe or a broken link."""
    if not (is_remote(path) or os.path.isfile(path)):
        return None
    try:
        with reading(path) as file, file.open("rb") as stream:
            return stream.read(2**20)
    except (FileNotFoundError, PermissionError):
        return None


def write_bytes(path: str, data: bytes) -> None:
    """Readers see the old content or the new, never a part. Missing folders are made."""
    refuse_other_schemes(path)
    _backend(path).write_bytes(path, data)


@contextlib.contextmanager
def writing(path: str) -> Iterator[Path]:
    """Yields a local path to write to. The file becomes `path`, atomically, when the block succeeds."""
    refuse_other_schemes(path)
    with naming(_disk_for(path)), _backend(path).writing(path) as file:
        yield file


def upload(local: Path, path: str) -> None:
    """Copy a local file to `path`, atomically."""
    refuse_other_schemes(path)
    _backend(path).upload(local, path)


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    _backend(path).remove(path)
