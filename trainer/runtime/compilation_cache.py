"""Verifies the entries of XLA's persistent compilation cache, and keeps it within its size limit.

TensorFlow writes an entry under a temporary name and then renames it, so a killed process leaves no torn
entry. It raises on one that is damaged in any other way, so those are removed before it starts.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import IO, BinaryIO

from trainer.storage import atomic_cache
from trainer.storage.checksums import file_digest

LEAST_FREE_BYTES = 2 * 2**30
_PROBE_BYTES = 64 * 2**20
_DAY_SECONDS = 24 * 3600
_LOCK = ".lock"
# An entry is a protocol buffer with three length-delimited fields: its key, its HLO and its executable.
_FIELD_TAGS = (b"\x0a", b"\x12", b"\x1a")


def make_private(root: Path) -> None:
    """Entries are machine code that this user will run, so nobody else may write them."""
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.stat()
    if status.st_uid != os.getuid():
        raise PermissionError(f"{root} belongs to another user")
    if status.st_mode & 0o077:
        root.chmod(0o700)


def has_room(folder: Path) -> bool:
    """TensorFlow fails a compilation whose entry it cannot write, so it must not try on a full disk."""
    try:
        # A user's quota does not show in the disk's free space.
        with tempfile.TemporaryFile(dir=folder) as probe:
            os.posix_fallocate(probe.fileno(), 0, _PROBE_BYTES)
    except OSError:
        return False
    return shutil.disk_usage(folder).free >= LEAST_FREE_BYTES


def mark_in_use(folder: Path) -> IO:
    """Takes a shared lock, which lasts until the returned file is closed or this process ends."""
    file = (folder / _LOCK).open("a+b")
    with contextlib.suppress(OSError):  # Without locks, every folder counts as in use.
        fcntl.flock(file, fcntl.LOCK_SH)
    return file


def verify_entries(folder: Path) -> None:
    """Removes damaged entries, and records the checksums of new ones."""
    for entry in folder.glob("*.pb"):
        with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
            if not _is_intact(entry):
                _remove_entry(entry)


def _is_intact(entry: Path) -> bool:
    record_path = entry.with_suffix(".sha256")
    record = atomic_cache.read_record(record_path)
    with entry.open("rb") as file:
        status = os.fstat(file.fileno())
        version = [status.st_size, status.st_mtime_ns]
        # Reading every entry would slow each start, and reset the access times that LRU eviction uses.
        if record and record["version"] == version:
            return True
        checksum = file_digest(entry)
        if record and record["checksum"] != checksum:
            return False
        # A machine that loses power may keep an entry's name and only the start of its content.
        if not _has_all_fields(file, status.st_size):
            return False
        with contextlib.suppress(OSError):  # An entry with no record is only verified again.
            os.fsync(file.fileno())
            atomic_cache.write_record(record_path, {"checksum": checksum, "version": version})
    return True


def _has_all_fields(file: BinaryIO, size: int) -> bool:
    file.seek(0)
    for tag in _FIELD_TAGS:
        if file.read(1) != tag:
            return False
        file.seek(min(_read_varint(file), size), os.SEEK_CUR)
    return file.tell() == size


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        # The end of the file counts as a continuation, so a length that is cut short comes out huge.
        (byte,) = file.read(1) or b"\xff"
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def evict(root: Path, max_bytes: int) -> None:
    """Removes the least recently used entries of all folders under `root`, until the rest fit.

    TensorFlow raises if an entry vanishes between its check and its read. So a folder that a
    process is using keeps what was used within the last day, even if that leaves the cache too large.
    """
    yesterday = time.time() - _DAY_SECONDS
    with contextlib.ExitStack() as locks:
        idle = {folder for folder in root.glob("*/") if _lock_if_idle(folder, locks)}

        def may_evict(file: Path, status: os.stat_result) -> bool:
            return file.parent in idle or _last_use(status) < yesterday

        for partial, status in _stat_files(root, "*/*.tmp"):
            if may_evict(partial, status):
                partial.unlink(missing_ok=True)
        entries = sorted(_stat_files(root, "*/*.pb"), key=lambda found: _last_use(found[1]))
        excess = sum(status.st_size for _, status in entries) - max_bytes
        for entry, status in entries:
            if excess > 0 and may_evict(entry, status):
                _remove_entry(entry)
                excess -= status.st_size


def _lock_if_idle(folder: Path, locks: contextlib.ExitStack) -> bool:
    try:
        file = locks.enter_context((folder / _LOCK).open("a+b"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _stat_files(root: Path, pattern: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    for file in root.glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # Another process has just renamed or removed it.
            found.append((file, file.stat()))
    return found


def _last_use(status: os.stat_result) -> float:
    return max(status.st_atime, status.st_mtime)


def _remove_entry(entry: Path) -> None:
    entry.with_suffix(".sha256").unlink(missing_ok=True)
    entry.unlink(missing_ok=True)
