"""Recognises what this trainer wrote among a user's files, so that none of it is read as data."""

import re
from collections.abc import Collection
from pathlib import Path

from trainer import storage
from trainer.storage.output_names import FOLDERS, NAMES

# A file of this name that holds these words shows that a job has written to its folder.
OUTPUT_FOLDER_MARKS = {
    ".trainer-wrote.json": b'"wrote"',
    "status.json": b'"resumed_from"',
    "job.json": b'"Model.name"',
    "plan.json": b'"accumulation_steps"',
}
# These show that the whole folder is an exported model or adapter.
EXPORT_MARKS = {
    "config.json": b'"tf_trainer"',
    "trainer_notes.json": b'"generation"',
    "saved_model.pb": b"",
}
_OUTPUTS = {name.partition("/")[0] for name in (*NAMES, *FOLDERS)}
# Logs are the trainer's output too, though the user's shell names them.
_LOG_OR_CONFIG = re.compile(r".*\.log|nohup\.out|config-\w+\.gin")
_COMPARISON_MARKS = {"compare.html": b'content="tf-trainer compare"'}
_CACHE_PART = re.compile(r"(tokens|downloads|kernels|triton|xla)(-\d+)?")
_CACHE_LOCKS = "*/" + "[0-9a-f]" * 32 + ".lock"


def _has_mark(folder: str, names: Collection[str], marks: dict[str, bytes]) -> bool:
    for name, words in marks.items():
        head = storage.read_head(storage.join(folder, name)) if name in names else None
        if head is not None and words in head:
            return True
    return False


def _is_cache_folder(folder: str) -> bool:
    """The one in use, or one that another setting of TRAINER_CACHE has left."""
    if storage.is_remote(folder):
        return False
    return Path(folder).resolve() == storage.cache_location().resolve() or any(
        Path(folder).glob(_CACHE_LOCKS)
    )


def find_own_outputs(folder: str, names: Collection[str]) -> set[str]:
    """Those of the names in a folder that this trainer wrote. The user's files beside them are still data."""
    if _has_mark(folder, names, EXPORT_MARKS):
        return set(names)
    own: set[str] = set()
    if _has_mark(folder, names, OUTPUT_FOLDER_MARKS):
        own.update(name for name in names if name in _OUTPUTS or _LOG_OR_CONFIG.fullmatch(name))
    if _has_mark(folder, names, _COMPARISON_MARKS):
        own.update(_COMPARISON_MARKS)
    cache_parts = list(filter(_CACHE_PART.fullmatch, names))
    if cache_parts and _is_cache_folder(folder):
        own.update(cache_parts)
    return own
