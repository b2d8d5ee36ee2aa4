"""The data files below a folder or behind a pattern, on a disk or on gs://."""

import functools
import glob
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from trainer import storage
from trainer.data.files.own_outputs import find_own_outputs
from trainer.errors import UserError

# What editors, archivers and Spark leave beside the data.
_CLUTTER = re.compile(
    r"\..*|~\$.*|__MACOSX|Thumbs\.db|desktop\.ini|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+"
)
Children = dict[str, bool]  # Each name in a folder, and whether it is a folder itself.

# The datasets library's `save_to_disk` writes one split to a folder, or a folder for each split.
_SPLITS_FILE = "dataset_dict.json"
_STATE_FILE = "state.json"


def _list_local(folder: str) -> Children:
    if not os.access(folder, os.R_OK | os.X_OK):
        raise UserError(f"{folder} cannot be read. Check its permissions.")
    return {name: os.path.isdir(os.path.join(folder, name)) for name in os.listdir(folder)}


def _remote_tree(root: str) -> dict[str, Children]:
    """Every folder's children, from a single request."""
    tree: dict[str, Any] = {root: {}}
    for file in storage.list_files(root):
        steps = file.split("/")
        for depth, step in enumerate(steps):
            tree.setdefault(storage.join(root, *steps[:depth]), {})[step] = depth < len(steps) - 1
    return tree


def _read_json_list(folder: str, name: str, key: str) -> list[Any]:
    path = storage.join(folder, name)
    try:
        return list(json.loads(storage.read_bytes(path))[key])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Save the dataset again.") from error


def saved_splits(folder: str) -> list[str] | None:
    """The splits of a saved DatasetDict, each in a folder of its name. None for any other folder."""
    if not storage.exists(storage.join(folder, _SPLITS_FILE)):
        return None
    return [Path(str(name)).name for name in _read_json_list(folder, _SPLITS_FILE, "splits")]


def list_saved_dataset(folder: str, names: Collection[str]) -> list[str] | None:
    """A saved Dataset's files, without those that a later `map` left. None for any other folder."""
    if _SPLITS_FILE in names:
        splits = ", ".join(saved_splits(folder) or ())
        raise UserError(f"{folder} holds the splits {splits}. Name the folder of the one to use.")
    if _STATE_FILE not in names or "dataset_info.json" not in names:
        return None
    listed = _read_json_list(folder, _STATE_FILE, "_data_files")
    files = [Path(str(each.get("filename"))).name for each in listed if isinstance(each, dict)]
    for file in files:
        path = storage.join(folder, file)
        if file not in names or not (storage.is_remote(path) or Path(path).stat().st_size):
            raise UserError(
                f"{path} is missing or empty, though {_STATE_FILE} lists it. Copy the folder again."
            )
    return files


def _walk(folder: str, children_of: Callable[[str], Children]) -> Iterator[PurePosixPath]:
    children = children_of(folder)
    if (saved := list_saved_dataset(folder, children)) is not None:
        yield from map(PurePosixPath, saved)
        return
    for name in sorted(children.keys() - find_own_outputs(folder, children)):
        if _CLUTTER.fullmatch(name):
            continue
        if children[name]:
            yield from (name / below for below in _walk(storage.join(folder, name), children_of))
        else:
            yield PurePosixPath(name)


def list_folder(folder: str) -> list[PurePosixPath]:
    """The files at any depth, relative to the folder and sorted, without the trainer's own outputs."""
    return list(_walk(folder, _remote_tree(folder).__getitem__ if storage.is_remote(folder) else _list_local))


def fixed_folder(pattern: str) -> str:
    """The part of a pattern before its first name with a wildcard, with the slash that ends it."""
    steps = itertools.takewhile(lambda step: not glob.has_magic(step), pattern.split("/"))
    return "".join(f"{step}/" for step in steps)


def list_matches(pattern: str) -> list[str]:
    """The files and folders that match, sorted, without the trainer's own outputs."""
    if storage.is_remote(pattern) or "**" in pattern:
        matches = storage.glob(pattern)
    else:
        matches = sorted(glob.glob(pattern))
    root = fixed_folder(pattern)

    @functools.cache
    def own_outputs_in(folder: str) -> set[str]:
        return find_own_outputs(folder or ".", set(storage.list_names(folder or ".")))

    def is_own(match: str) -> bool:
        steps = match.removeprefix(root).split("/")
        folders = (storage.join(root, *steps[:depth]) for depth in range(len(steps)))
        return any(step in own_outputs_in(folder) for step, folder in zip(steps, folders, strict=True))

    kept = [match for match in matches if not is_own(match)]
    if matches and not kept:
        raise UserError(f"{pattern} matches only this trainer's own outputs. Name your data's files.")
    return kept
