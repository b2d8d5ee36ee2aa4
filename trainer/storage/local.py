"""Files on a local or mounted disk. gcs/objects.py has the same functions for gs://."""

import contextlib
import errno
import functools
import glob as globbing
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from trainer.storage import scratch
from trainer.storage.checksums import Checksum, FileVersion, file_checksum
from trainer.storage.write_errors import annotate_disk_errors

exists = os.path.exists
is_folder = os.path.isdir


def _raise_unless_absent(error: OSError) -> None:
    # An unreadable folder must not pass for an empty one: a run would start again from nothing.
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def list_files(folder: str) -> list[str]:
    found = []
    for root, folders, names in os.walk(folder, onerror=_raise_unless_absent):
        folders[:] = [name for name in folders if not name.startswith(scratch.PREFIX)]
        found += [os.path.relpath(os.path.join(root, name), folder) for name in names]
    return sorted(found)


def list_names(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith(scratch.PREFIX))
    except (FileNotFoundError, NotADirectoryError):
        return []


def glob(pattern: str) -> list[str]:
    return sorted({path for path in globbing.glob(pattern, recursive=True) if os.path.isfile(path)})


def checksum(path: str) -> Checksum:
    return _checksum_of_version(path, FileVersion.of(os.stat(path)))


@functools.lru_cache(maxsize=4096)
def _checksum_of_version(path: str, version: FileVersion) -> Checksum:
    return file_checksum(Path(path))


def read_bytes(path: str) -> bytes:
    return Path(path).read_bytes()


def read_range(path: str, start: int, stop: int) -> bytes:
    with open(path, "rb") as stream:
        stream.seek(start)
        return stream.read(stop - start)


@contextlib.contextmanager
def reading(path: str) -> Iterator[Path]:
    os.stat(path)
    yield Path(path)


def flush(path: Path) -> None:
    """Calls fsync on a file or folder, so that a power cut cannot reorder writes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with annotate_disk_errors(str(path)):  # A network disk may find only now that it is full.
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some mounts cannot flush folders.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: str) -> Iterator[Path]:
    target = Path(path)
    with annotate_disk_errors(path), scratch.scratch_folder(target.parent) as folder:
        staged = folder / target.name
        yield staged
        move(staged, path)


@contextlib.contextmanager
def creating(path: str) -> Iterator[Path]:
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch(exist_ok=False)
    try:
        yield target
        flush(target)
    except BaseException:
        target.unlink(missing_ok=True)  # It may be what has filled the disk.
        raise
    flush(target.parent)


def write_bytes(path: str, data: bytes) -> None:
    with writing(path) as staged:
        staged.write_bytes(data)


def move(file: Path, path: str) -> None:
    """Moves a file atomically. Both paths must be on one file system."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    flush(file)
    file.replace(target)
    flush(target.parent)


def replace_folder(staged: Path, target: Path) -> None:
    for path in (*staged.rglob("*"), staged):
        flush(path)
    for attempt in itertools.count():
        # The old folder goes into the scratch area in one move, and is deleted with it.
        with contextlib.suppress(FileNotFoundError):
            target.rename(staged.with_name(f"replaced-{attempt}"))
        try:
            staged.rename(target)
            break
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # These mean that we lost a race.
                raise
    flush(target.parent)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
