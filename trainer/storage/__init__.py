"""Local and gs:// paths behind one small interface. Google's client is imported on first use."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from trainer.storage import local, scratch
from trainer.storage.cache import cache_folder, cache_location, local_copy  # noqa: F401
from trainer.storage.checksums import UNKNOWN_CHECKSUM, Checksum, Checksums, file_checksum  # noqa: F401
from trainer.storage.paths import is_hidden, is_remote, join, refuse_other_schemes  # noqa: F401
from trainer.storage.run_folder import RunFolder  # noqa: F401
from trainer.storage.write_errors import annotate_disk_errors


def _backend(path: str) -> ModuleType:
    if is_remote(path):
        from trainer.storage.gcs import objects

        return objects
    return local


def _remote_staging() -> ModuleType:
    from trainer.storage.gcs import staging

    return staging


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


def read_range(path: str, start: int, stop: int) -> bytes:
    """Fewer bytes come back if the file ends first. GCS has no checksum for a part, so check them."""
    return _backend(path).read_range(path, start, stop)


@contextlib.contextmanager
def reading(path: str) -> Iterator[Path]:
    """Yields a local path to the file. A gs:// file is downloaded, and deleted after the block."""
    with annotate_disk_errors(_disk_for(path)), _backend(path).reading(path) as file:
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
    with annotate_disk_errors(_disk_for(path)), _backend(path).writing(path) as file:
        yield file


@contextlib.contextmanager
def creating(path: str) -> Iterator[Path]:
    """Like `writing`, for a fresh name that nobody reads yet. A kill may leave the file cut short.

    Several hosts can use it in one folder even if they do not see each other's file locks.
    """
    refuse_other_schemes(path)
    with annotate_disk_errors(_disk_for(path)), _backend(path).creating(path) as file:
        yield file


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    _backend(path).remove(path)


@contextlib.contextmanager
def publishing(
    destination: str, last: str | None = None, keep: Callable[[str], bool] = lambda name: False
) -> Iterator[Path]:
    """Yields an empty local folder that replaces `destination` when the block succeeds.

    Existing files that `keep` accepts stay, unless the new folder has the same names. If any stay, or on
    GCS, one rename cannot do it. Then `last` is removed first and written last, as a commit marker.
    """
    refuse_other_schemes(destination)
    remote = is_remote(destination)
    parent = Path(tempfile.gettempdir()) if remote else Path(destination).resolve().parent
    leftovers = _remote_staging().cleared(destination) if remote else contextlib.nullcontext()
    with annotate_disk_errors(_disk_for(destination)), leftovers, scratch.scratch_folder(parent) as staged:
        yield staged
        offloaded = list(_offloaded_checksums(destination))
        names = [*offloaded, *list_files(str(staged))]
        if last is not None and last not in names:
            raise ValueError(f"{last} was to complete {destination}, but was not written.")
        others = [name for name in _list_files_and_links(destination) if name not in names]
        stale = [name for name in others if not keep(name)]
        if remote or stale != others:
            _replace_file_by_file(staged, offloaded, destination, last, stale)
        else:
            local.replace_folder(staged, Path(destination).resolve())


def offload(staged: Path, name: str, destination: str) -> None:
    """Within `publishing`, says that a large file is complete. For gs://, it then leaves the local disk."""
    if is_remote(destination):
        _remote_staging().stage(staged / name, name, destination)


def staged_checksums(staged: Path, destination: str) -> Checksums:
    """Within `publishing`, the checksums of all the new files, including those that were offloaded."""
    on_disk = {name: file_checksum(staged / name) for name in list_files(str(staged))}
    return dict(sorted((_offloaded_checksums(destination) | on_disk).items()))


def _offloaded_checksums(destination: str) -> Checksums:
    return _remote_staging().checksums(destination) if is_remote(destination) else {}


def _list_files_and_links(folder: str) -> list[str]:
    links = [] if is_remote(folder) else [path for path in Path(folder).rglob("*") if path.is_symlink()]
    return sorted({*list_files(folder), *(str(link.relative_to(folder)) for link in links)})


def _replace_file_by_file(
    staged: Path, offloaded: list[str], destination: str, last: str | None, stale: list[str]
) -> None:
    for name in [last, *stale] if last else stale:
        remove(join(destination, name))
    for name in offloaded:
        _remote_staging().move_into_place(name, destination)
    put = _backend(destination).upload if is_remote(destination) else local.move
    for name in sorted(list_files(str(staged)), key=lambda name: name == last):
        put(staged / name, join(destination, name))
