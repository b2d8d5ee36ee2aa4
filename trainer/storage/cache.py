"""The cache folder, and local copies of remote files in it."""

import hashlib
import json
import logging
import os
from collections.abc import Collection
from pathlib import Path

from trainer.errors import UserError
from trainer.storage import local, scratch
from trainer.storage.paths import is_remote, join
from trainer.storage.write_errors import naming

logger = logging.getLogger("trainer")


def cache_location() -> Path:
    if chosen := os.environ.get("TRAINER_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "tf-trainer"


def cache_folder(part: str | None = None) -> Path:
    """The cache folder, or a part of it that only this user can enter. Made if it is missing.

    An existing cache folder keeps its permissions, since it may be one that others use too, such as /tmp.
    """
    folder = cache_location()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if part is not None:
            folder /= part
            if folder.exists() and folder.stat().st_uid != os.getuid():
                folder = folder.with_name(f"{part}-{os.getuid()}")
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.stat().st_mode & 0o077:
                folder.chmod(0o700)
    except OSError as error:
        raise UserError(
            f"Cannot make the private cache folder {folder}: {error.strerror}. "
            "Set TRAINER_CACHE to a folder of your own that can be written."
        ) from error
    return folder


def local_copy(path: str, only: Collection[str] | None = None) -> Path:
    """A local path as it is; a remote file or folder under its own name in the cache.

    With `only`, a folder's other files are not downloaded.
    """
    if not is_remote(path):
        return Path(path)
    from trainer.storage.gcs import objects

    return objects.until_unchanged(lambda: _cached(path.rstrip("/"), only))


def _cached(path: str, only: Collection[str] | None) -> Path:
    from trainer.storage.gcs import objects

    name = path.rpartition("/")[2]
    if entry := objects.stat(path):
        entries = {name: entry}
    else:
        listed = objects.entries(path)
        entries = {join(name, file): entry for file, entry in listed.items() if only is None or file in only}
    if not entries:
        raise objects.absent(path)
    versions = sorted((entry.path, entry.generation) for entry in entries.values())
    downloads = cache_folder("downloads")
    copy = downloads / hashlib.sha256(json.dumps([path, versions]).encode()).hexdigest()[:32]
    if _is_whole(copy):
        return copy / name
    with (
        naming(str(downloads)),
        scratch.scratch_folder(downloads) as staged,
        copy.with_suffix(".lock").open("ab") as file,
    ):
        # The rename is what makes this safe. The lock saves a host's workers from each downloading it.
        scratch.lock(file, wait=True)
        if _is_whole(copy):
            return copy / name
        for relative, entry in entries.items():
            local.flush(objects.download(entry, staged, relative))
        local.write_bytes(str(copy.with_suffix(".json")), _checksums(staged))
        if copy.exists():
            logger.warning("The copy of %s in %s was damaged, so it was downloaded again.", path, downloads)
            local.remove(str(copy))
        try:
            staged.rename(copy)
        except OSError:
            if not copy.exists():
                raise
    return copy / name


def _checksums(folder: Path) -> bytes:
    names = local.list_files(str(folder))
    return json.dumps({name: local.checksum(str(folder / name)) for name in names}).encode()


def _is_whole(copy: Path) -> bool:
    # Not the bucket's own checksums, which for a compressed object are of other bytes.
    try:
        return copy.with_suffix(".json").read_bytes() == _checksums(copy)
    except FileNotFoundError:
        return False
