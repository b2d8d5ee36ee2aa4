"""Data fingerprints as format 1 made them: of every file in a folder, even test splits and our outputs."""

import glob
import os
import re
from pathlib import Path

from trainer import storage
from trainer.config.loading import shipped
from trainer.data.files import listing
from trainer.storage.checksums import digest, file_digest

_CLUTTER = re.compile(r"\..*|~\$.*|_SUCCESS|__MACOSX|Thumbs\.db|desktop\.ini")


def _expand_path(path: str) -> list[Path]:
    if storage.is_remote(path):
        names = sorted(storage.glob(path)) if glob.has_magic(path) else [path]
        return [storage.local_copy(name) for name in names]
    local = os.path.expanduser(shipped(path))
    names = [local] if os.path.exists(local) else sorted(glob.glob(local, recursive=True))
    return [Path(name) for name in names if "**" not in local or os.path.isfile(name)]


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    children = {name: (path / name).is_dir() for name in sorted(os.listdir(path))}
    if (saved := listing.list_saved_dataset(str(path), children)) is not None:
        return [path / name for name in saved]
    return [file for name in children if not _CLUTTER.fullmatch(name) for file in _list_files(path / name)]


def fingerprint(path: str, target_path: str | None) -> str:
    """What format 1 would record for these paths today."""
    texts, targets = (
        [file for match in _expand_path(each) for file in _list_files(match)] if each else []
        for each in (path, target_path)
    )
    has_subfolders = len({file.parent for file in texts}) > 1
    return digest(
        [(file.parent.name if has_subfolders else "", file_digest(file)) for file in texts + targets]
    )
