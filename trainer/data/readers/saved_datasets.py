"""Folders that the datasets library's `save_to_disk` wrote: one split, or a folder for each."""

import glob
import json
import os
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.errors import UserError

_SPLITS_FILE = "dataset_dict.json"
_STATE_FILE = "state.json"
_SPLITS_FOR = {
    "train": ("train",),
    "eval": ("validation", "valid", "val", "dev", "eval", "test"),
    "predict": ("predict", "test"),
}


def _entry(path: str, key: str) -> list[Any]:
    try:
        return list(json.loads(storage.read_bytes(path))[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Save the dataset again.") from error


def _exists(path: str) -> bool:
    if not storage.is_remote(path):
        return os.path.isfile(path)
    try:
        return not glob.has_magic(path) and storage.exists(path)
    except UserError:
        return False  # this mode may have no use for the path. If it has, reading it names the fault.


def split_folder(path: str, role: str) -> str:
    """Of a folder with several splits, the one for training, evaluating or predicting. Else the path."""
    listing = storage.join(os.path.expanduser(path), _SPLITS_FILE)
    if not _exists(listing):
        return path
    splits = _entry(listing, "splits")
    return next((storage.join(path, name) for name in _SPLITS_FOR[role] if name in splits), path)


def data_files(folder: Path) -> list[Path] | None:
    """None for any other folder. A later `map` leaves its own Arrow files beside these."""
    if (folder / _SPLITS_FILE).exists():
        splits = ", ".join(map(str, _entry(str(folder / _SPLITS_FILE), "splits")))
        raise UserError(f"{folder} holds the splits {splits}. Name the folder of the one to use.")
    if not ((folder / _STATE_FILE).exists() and (folder / "dataset_info.json").exists()):
        return None
    listed = _entry(str(folder / _STATE_FILE), "_data_files")
    files = [folder / Path(str(each.get("filename"))).name for each in listed if isinstance(each, dict)]
    for file in files:
        if not (file.is_file() and file.stat().st_size):
            raise UserError(
                f"{file} is missing or empty, though {_STATE_FILE} lists it. Copy the folder again."
            )
    return files
