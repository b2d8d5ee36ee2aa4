"""Folders that the datasets library's `save_to_disk` wrote: one split, or a folder for each."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.errors import UserError

_SPLITS_FILE = "dataset_dict.json"
_STATE_FILE = "state.json"


def _read_entry(folder: str, name: str, key: str) -> list[Any]:
    path = storage.join(folder, name)
    try:
        return list(json.loads(storage.read_bytes(path))[key])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Save the dataset again.") from error


def saved_splits(folder: str) -> list[str] | None:
    """The splits of a saved DatasetDict, each in a folder of its name. None for any other folder."""
    if not storage.exists(storage.join(folder, _SPLITS_FILE)):
        return None
    return [Path(str(name)).name for name in _read_entry(folder, _SPLITS_FILE, "splits")]


def data_files(folder: str, names: Collection[str]) -> list[str] | None:
    """None for any other folder. A later `map` leaves its own Arrow files beside these."""
    if _SPLITS_FILE in names:
        splits = ", ".join(saved_splits(folder) or ())
        raise UserError(f"{folder} holds the splits {splits}. Name the folder of the one to use.")
    if _STATE_FILE not in names or "dataset_info.json" not in names:
        return None
    listed = _read_entry(folder, _STATE_FILE, "_data_files")
    files = [Path(str(each.get("filename"))).name for each in listed if isinstance(each, dict)]
    for file in files:
        path = storage.join(folder, file)
        if file not in names or not (storage.is_remote(path) or Path(path).stat().st_size):
            raise UserError(
                f"{path} is missing or empty, though {_STATE_FILE} lists it. Copy the folder again."
            )
    return files
