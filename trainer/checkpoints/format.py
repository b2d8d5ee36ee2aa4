"""One checkpoint's files: safetensors files, then a marker that indexes them and commits them."""

import hashlib
import json
import re
from typing import Any, Self

from trainer import storage
from trainer.checkpoints.array_files import index_file
from trainer.errors import TrainerError, UserError

# In version 1 every tensor is whole, and the marker has no index.
FORMAT_VERSION = 2
MARKER = "checkpoint.json"
SHARD = re.compile(r"arrays-\d{5,}-[0-9a-f]{8}\.safetensors")
_PROBE = re.compile(r"\.probe-\d+-[0-9a-f]{8}")


class DamagedCheckpoint(TrainerError):
    """A checkpoint's files are missing or are not what was written."""

    @classmethod
    def at(cls, folder: str, reason: str) -> Self:
        return cls(f"The checkpoint {folder} is damaged: {reason}.")


class NewerCheckpoint(UserError):
    """A later release wrote the checkpoint."""


def file_name(number: int, save_id: str) -> str:
    return f"arrays-{number:05}-{save_id}.safetensors"


def file_number(name: str) -> int:
    return int(name.split("-")[1])


def probe_name(rank: int, save_id: str) -> str:
    """The empty file by which workers find out whether they share a folder. Pruning removes it."""
    return f".probe-{rank}-{save_id}"


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _write_content(folder: str, content: dict[str, Any]) -> None:
    text = json.dumps({**content, "sha256": _digest(content)}, indent=2)
    storage.write_bytes(storage.join(folder, MARKER), text.encode())


def write_marker(
    folder: str, step: int, files: dict[str, Any], record: dict[str, Any], pinned: int | None
) -> None:
    content = {"format_version": FORMAT_VERSION, "step": step, "files": files, "pinned": pinned}
    _write_content(folder, content | {"record": record})


def read_marker(folder: str, step: int) -> dict[str, Any]:
    try:
        data = storage.read_bytes(storage.join(folder, MARKER))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedCheckpoint.at(folder, f"it has no {MARKER}, so its save did not finish") from None
    try:
        content = json.loads(data)
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise DamagedCheckpoint.at(folder, f"{MARKER} is cut short or garbled")
    digest = content.pop("sha256", None)
    version = content.get("format_version")
    # A flipped bit can turn the version from 2 into 3. The digest then still fits the true version.
    known = range(1, FORMAT_VERSION + 1)
    fitting = [each for each in known if digest == _digest({**content, "format_version": each})]
    if isinstance(version, int) and version > FORMAT_VERSION and not fitting:
        raise NewerCheckpoint(
            f"The checkpoint {folder} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade the trainer, or choose another Run.output_dir."
        )
    if version not in fitting:
        raise DamagedCheckpoint.at(folder, f"{MARKER} fails its checksum")
    if content["step"] != step:
        raise DamagedCheckpoint.at(folder, f"it holds step {content['step']}")
    return content


def _check_checksum(folder: str, name: str, found: storage.Checksum, expected: dict[str, Any]) -> None:
    if found.size != expected["size"]:
        raise DamagedCheckpoint.at(folder, f"{name} has {found.size:,} bytes instead of {expected['size']:,}")
    if found.crc32c != expected["crc32c"]:
        raise DamagedCheckpoint.at(folder, f"{name} fails its checksum")


def list_saved_files(folder: str, step: int) -> list[str]:
    """The files that a save wrote in a step's folder, even if it did not finish. The marker comes first."""
    names = storage.list_names(folder)
    shards = [name for name in names if SHARD.fullmatch(name) or _PROBE.fullmatch(name)]
    if MARKER not in names:
        return shards
    if not shards:
        try:
            read_marker(folder, step)
        except DamagedCheckpoint:  # Another program has the same name for a file of its own.
            return []
    return [MARKER, *shards]


def check_file(folder: str, name: str, expected: dict[str, Any]) -> None:
    """Raises DamagedCheckpoint unless the file is as it was written. On GCS this downloads nothing."""
    try:
        _check_checksum(folder, name, storage.checksum(storage.join(folder, name)), expected)
    except FileNotFoundError:
        raise DamagedCheckpoint.at(folder, f"{name} is missing") from None


def read_record(folder: str, step: int) -> dict[str, Any]:
    """Downloads only the marker."""
    return read_marker(folder, step)["record"]


def replace_record(folder: str, step: int, record: dict[str, Any], pinned: int | None) -> None:
    """Rewrites the marker alone, atomically."""
    _write_content(folder, read_marker(folder, step) | {"pinned": pinned, "record": record})


def read_indexed_marker(folder: str, step: int) -> dict[str, Any]:
    """The marker. Files that it has no index of are read through once, to make one."""
    marker = read_marker(folder, step)
    for name, entry in marker["files"].items():
        if "arrays" in entry:
            continue
        path = storage.join(folder, name)
        try:
            with storage.reading(path) as file:
                _check_checksum(folder, name, storage.file_checksum(file), entry)
                entry |= index_file(file)
        except FileNotFoundError:
            if storage.exists(path):  # The trouble is with the temporary folder, not the checkpoint.
                raise
            raise DamagedCheckpoint.at(folder, f"{name} is missing") from None
    return marker
