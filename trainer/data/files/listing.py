"""The data files below a folder or behind a pattern, on a disk or on gs://."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

from trainer import storage
from trainer.data.files import saved_datasets
from trainer.data.files.own_outputs import find_own_outputs
from trainer.errors import UserError

# What editors, archivers and Spark leave beside the data.
_CLUTTER = re.compile(
    r"\..*|~\$.*|__MACOSX|Thumbs\.db|desktop\.ini|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+"
)
Children = dict[str, bool]  # Each name in a folder, and whether it is a folder itself.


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


def _walk(folder: str, children_of: Callable[[str], Children]) -> Iterator[PurePosixPath]:
    children = children_of(folder)
    if (saved := saved_datasets.data_files(folder, children)) is not None:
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
