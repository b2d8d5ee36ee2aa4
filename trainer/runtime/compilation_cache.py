"""Turns on XLA's persistent compilation cache, verifies its entries and keeps it within its size limit.

TensorFlow writes an entry under a temporary name and then renames it, so a killed process leaves no torn
entry. It raises on one that is damaged in any other way, so those are removed before it starts.
"""

import atexit
import contextlib
import fcntl
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import IO, BinaryIO

from trainer import storage
from trainer.config import Hardware
from trainer.errors import UserError
from trainer.runtime import machine
from trainer.storage import atomic_cache
from trainer.storage.checksums import file_digest

logger = logging.getLogger("trainer")

_DIRECTORY = "--tf_xla_persistent_cache_directory"
_DEVICE_TYPES = "--tf_xla_persistent_cache_device_types"
_READ_ONLY = "--tf_xla_persistent_cache_read_only"
_PACKAGES = (
    *("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "libtpu"),
    *("nvidia-cudnn-cu12", "nvidia-cublas-cu12", "nvidia-cuda-nvcc-cu12"),
)
LEAST_FREE_BYTES = 2 * 2**30
_PROBE_BYTES = 64 * 2**20
_DAY_SECONDS = 24 * 3600
_LOCK = ".lock"
# An entry is a protocol buffer with three length-delimited fields: its key, its HLO and its executable.
_FIELD_TAGS = (b"\x0a", b"\x12", b"\x1a")


def set_flags(hardware: Hardware) -> None:
    """Sets TF_XLA_FLAGS, so call it before TensorFlow is imported. The user's own flags are left alone."""
    for_gpus_only = hardware.compilation_cache is None
    wanted = _will_use_gpus(hardware) if for_gpus_only else hardware.compilation_cache
    if not wanted or _read_flag(_DIRECTORY) is not None:
        return
    if _may_use_mixed_gpus():
        logger.warning("The compilation cache is off, as one card's programs may not suit the others.")
        return
    try:
        folder = storage.cache_folder() / "xla" / toolchain(with_cpu=not for_gpus_only)
        is_writable = _prepare_folder(folder, int(hardware.compilation_cache_gb * 2**30))
    except (OSError, UserError) as error:
        logger.warning("The compilation cache is off: %s.", str(error).rstrip("."))
        return
    _set_default_flag(_DIRECTORY, f'"{folder}"')
    if for_gpus_only:
        _set_default_flag(_DEVICE_TYPES, "GPU")
    if not is_writable:
        logger.warning("The disk of %s is nearly full, so newly compiled programs are not kept.", folder)
        _set_default_flag(_READ_ONLY, "true")


def cache_is_on() -> bool:
    """Whether this process writes the GPU programs that it compiles to a cache, ours or the user's."""
    device_types = _read_flag(_DEVICE_TYPES)
    covers_gpus = not device_types or "GPU" in device_types.split(",")
    is_read_only = _read_flag(_READ_ONLY) not in (None, "false", "0")
    return bool(_read_flag(_DIRECTORY)) and covers_gpus and not is_read_only


def _read_flag(name: str) -> str | None:
    """Returns the flag's last value in TF_XLA_FLAGS: "" if it has no value, and None if it is not set."""
    pattern = rf"""(?<!\S){name}(?:=("[^"]*"|'[^']*'|\S*))?(?!\S)"""
    values = re.findall(pattern, os.environ.get("TF_XLA_FLAGS", ""))
    return values[-1].strip("\"'") if values else None


def _set_default_flag(name: str, value: str) -> None:
    if _read_flag(name) is None:
        os.environ["TF_XLA_FLAGS"] = f"{os.environ.get('TF_XLA_FLAGS', '')} {name}={value}".strip()


def _will_use_gpus(hardware: Hardware) -> bool:
    return not hardware.cpu_replicas and not machine.wants_tpu(hardware) and machine.has_cuda_driver()


def _may_use_mixed_gpus() -> bool:
    """With GPUs of different models, TensorFlow would load code compiled for one on the others."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(machine.gpu_models()) > 1 and (visible is None or "," in visible)


def _prepare_folder(folder: Path, max_bytes: int) -> bool:
    """Returns whether the disk has room for new entries."""
    make_private(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} cannot be written")
    evict(folder.parent, max_bytes)
    mark = mark_in_use(folder)
    atexit.register(_release_folder, folder, mark, max_bytes)
    verify_entries(folder)
    return has_room(folder)


def _release_folder(folder: Path, mark: IO, max_bytes: int) -> None:
    mark.close()
    with contextlib.suppress(OSError):  # The next start does the same.
        verify_entries(folder)
        evict(folder.parent, max_bytes)


def toolchain(with_cpu: bool = False) -> str:
    """A digest of the compiler and devices. TensorFlow's own cache key covers only the program."""
    models = machine.gpu_models()
    parts = [os.environ.get(name, "") for name in ("XLA_FLAGS", "TPU_ACCELERATOR_TYPE")] + sorted(models)
    # Among cards of one model it does not matter which a restarted job is given.
    if len(models) != 1:
        parts.append(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    parts += [f"{name} {machine.package_version(name)}" for name in _PACKAGES]
    if with_cpu:
        parts += sorted(machine.cpu_features())
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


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
