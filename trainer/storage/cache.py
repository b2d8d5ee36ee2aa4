"""The cache folder, and local copies of remote files in it."""

import hashlib
import json
import os
from pathlib import Path

from trainer.errors import UserError
from trainer.storage import local, scratch
from trainer.storage.paths import is_remote, join


def cache_folder() -> Path:
    """Made if it is missing."""
    if chosen := os.environ.get("TRAINER_CACHE"):
        folder = Path(chosen).expanduser()
    else:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tf-trainer"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the cache folder {folder}: {error.strerror}. "
            "Set TRAINER_CACHE to a folder that can be written."
        ) from error
    return folder


def local_copy(path: str) -> Path:
    """A local path as it is; a remote file or folder under its own name in the cache."""
    if not is_remote(path):
        return Path(path)
    from trainer.storage import gcs

    path = path.rstrip("/")
    name = path.rpartition("/")[2]
    downloads = cache_folder() / "downloads"
    downloads.mkdir(exist_ok=True)
    while True:
        if entry := gcs.stat(path):
            entries = {name: entry}
        else:
            entries = {join(name, relative): entry for relative, entry in gcs.entries(path).items()}
        if not entries:
            raise gcs.absent(path)
        versions = sorted((entry.path, entry.generation) for entry in entries.values())
        copy = downloads / hashlib.sha256(json.dumps([path, versions]).encode()).hexdigest()[:32]
        if copy.exists():
            return copy / name
        # The lock only saves the workers of one host from each downloading the same thing.
        with copy.with_suffix(".lock").open("ab") as file, scratch.scratch_folder(downloads) as staged:
            scratch.lock(file, wait=True)
            if copy.exists():
                continue
            try:
                for relative, entry in entries.items():
                    gcs.download(entry, gcs.place_under(staged, relative))
                    local.flush(staged / relative)
            except gcs.Changed:
                continue
            try:
                staged.rename(copy)
            except OSError:
                if not copy.exists():
                    raise
            return copy / name
