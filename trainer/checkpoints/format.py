"""One checkpoint's files: safetensors shards, then a marker with their checksums that commits it."""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from more_itertools import constrained_batches

from trainer import storage
from trainer.errors import TrainerError, UserError
from trainer.storage.tensor_files import save_tensors

FORMAT_VERSION = 1
MARKER = "checkpoint.json"
SHARD = re.compile(r"arrays-\d{5}-[0-9a-f]{8}\.safetensors")
# Bounds the local disk that a save to GCS needs, and the work lost to a failed upload.
SHARD_BYTES = 512 << 20


@dataclass(frozen=True)
class Checkpoint:
    step: int
    arrays: dict[str, np.ndarray]
    record: dict[str, Any]


class DamagedCheckpoint(TrainerError):
    """A checkpoint's files are missing or are not what was written."""

    def __init__(self, folder: str, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {reason}.")


class NewerCheckpoint(UserError):
    """A later release wrote the checkpoint."""


def write_arrays(folder: str, arrays: dict[str, np.ndarray]) -> dict[str, storage.Checksum]:
    # Fresh names leave an earlier save of this step whole until its marker is replaced.
    save_id = secrets.token_hex(4)
    # safetensors writes an array's buffer in memory order, so a transposed view would be scrambled.
    contiguous = ((name, np.asarray(array, order="C")) for name, array in arrays.items())
    shards = constrained_batches(contiguous, SHARD_BYTES, get_len=lambda item: item[1].nbytes, strict=False)
    files = {}
    for index, shard in enumerate(shards):
        name = f"arrays-{index:05}-{save_id}.safetensors"
        with storage.writing(storage.join(folder, name)) as file:
            save_tensors(dict(shard), file)
            files[name] = storage.file_checksum(file)
    return files


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def write_marker(
    folder: str, step: int, files: dict[str, storage.Checksum], record: dict[str, Any], pinned: int | None
) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "files": {name: checksum._asdict() for name, checksum in files.items()},
        "pinned": pinned,
        "record": record,
    }
    text = json.dumps({**content, "sha256": _digest(content)}, indent=2)
    storage.write_bytes(storage.join(folder, MARKER), text.encode())


def _read_marker(folder: str, step: int) -> dict[str, Any]:
    try:
        data = storage.read_bytes(storage.join(folder, MARKER))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedCheckpoint(folder, f"it has no {MARKER}, so its save did not finish") from None
    try:
        content = json.loads(data)
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise DamagedCheckpoint(folder, f"{MARKER} is cut short or garbled")
    digest = content.pop("sha256", None)
    version = content.get("format_version")
    # A flipped bit can turn the version from 1 into 3. The digest then still fits the true version.
    fits_our_version = digest == _digest({**content, "format_version": FORMAT_VERSION})
    if isinstance(version, int) and version > FORMAT_VERSION and not fits_our_version:
        raise NewerCheckpoint(
            f"The checkpoint {folder} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade the trainer, or choose another Run.output_dir."
        )
    if version != FORMAT_VERSION or not fits_our_version:
        raise DamagedCheckpoint(folder, f"{MARKER} fails its checksum")
    if content["step"] != step:
        raise DamagedCheckpoint(folder, f"it holds step {content['step']}")
    return content


def _check_checksum(folder: str, name: str, found: storage.Checksum, expected: dict[str, Any]) -> None:
    if found.size != expected["size"]:
        raise DamagedCheckpoint(folder, f"{name} has {found.size:,} bytes instead of {expected['size']:,}")
    if found.crc32c != expected["crc32c"]:
        raise DamagedCheckpoint(folder, f"{name} fails its checksum")


def list_saved_files(folder: str, step: int) -> list[str]:
    """The files that a save wrote in a step's folder, even if it did not finish. The marker comes first."""
    names = storage.list_names(folder)
    shards = [name for name in names if SHARD.fullmatch(name)]
    if MARKER not in names:
        return shards
    if not shards:
        try:
            _read_marker(folder, step)
        except DamagedCheckpoint:  # Another program has the same name for a file of its own.
            return []
    return [MARKER, *shards]


def verify(folder: str, step: int) -> tuple[set[str], int | None]:
    """Checks the checksums without downloading arrays. Returns the file names and the pinned step."""
    marker = _read_marker(folder, step)
    for name, expected in marker["files"].items():
        try:
            _check_checksum(folder, name, storage.checksum(storage.join(folder, name)), expected)
        except FileNotFoundError:
            raise DamagedCheckpoint(folder, f"{name} is missing") from None
    return {MARKER, *marker["files"]}, marker["pinned"]


def read_record(folder: str, step: int) -> dict[str, Any]:
    """Downloads only the marker."""
    return _read_marker(folder, step)["record"]


def replace_record(folder: str, step: int, record: dict[str, Any], pinned: int | None) -> None:
    """Rewrites the marker alone, atomically."""
    marker = _read_marker(folder, step)
    files = {name: storage.Checksum(**checksum) for name, checksum in marker["files"].items()}
    write_marker(folder, step, files, record, pinned)


def read(folder: str, step: int) -> Checkpoint:
    marker = _read_marker(folder, step)
    arrays: dict[str, np.ndarray] = {}
    for name, expected in marker["files"].items():
        path = storage.join(folder, name)
        try:
            with storage.reading(path) as file:
                _check_checksum(folder, name, storage.file_checksum(file), expected)
                arrays.update(safetensors.numpy.load_file(file))
        except FileNotFoundError:
            if storage.exists(path):  # The trouble is with the temporary folder, not the checkpoint.
                raise
            raise DamagedCheckpoint(folder, f"{name} is missing") from None
    return Checkpoint(step, arrays, marker["record"])
