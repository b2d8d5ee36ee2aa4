"""The cache folder, and local copies of remote files in it."""

import os
from collections.abc import Collection
from pathlib import Path

from trainer.errors import UserError
from trainer.storage import atomic_cache
from trainer.storage.paths import is_remote, join
from trainer.storage.write_errors import annotate_disk_errors


def cache_location() -> Path:
    if chosen := os.environ.get("TRAINER_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "tf-trainer"


def cache_folder(part: str | None = None) -> Path:
    """Creates and returns the cache folder, or a subfolder of it that only this user can enter.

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
    """Downloads a gs:// file or folder into the cache, under its own name. A local path is returned as it is.

    With `only`, a folder's other files are not downloaded.
    """
    if not is_remote(path):
        return Path(path)
    from trainer.storage.gcs import objects

    return objects.retry_if_changed(lambda: _download_once(path.rstrip("/"), only))


def _download_once(path: str, only: Collection[str] | None) -> Path:
    from trainer.storage.gcs import client, objects

    name = path.rpartition("/")[2]
    if entry := objects.stat(path):
        entries = {name: entry}
    else:
        listed = objects.entries(path)
        entries = {join(name, file): entry for file, entry in listed.items() if only is None or file in only}
    if not entries:
        raise client.not_found_error(path)
    versions = sorted((entry.path, entry.generation) for entry in entries.values())
    downloads = cache_folder("downloads")
    copy = atomic_cache.path_for(downloads, [path, versions])

    def download(folder: Path) -> None:
        for relative, entry in entries.items():
            objects.download(entry, folder, relative)

    warning = f"The copy of {path} in {downloads} was damaged, so it is downloaded again."
    with annotate_disk_errors(str(downloads)):
        atomic_cache.get_or_build(copy, download, warning)
    return copy / name
