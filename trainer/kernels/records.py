"""Caches compiled kernels and the results of checking them. A lost record is simply computed again."""

import contextlib
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.storage import atomic_cache


def _record_path(key: str) -> Path:
    return atomic_cache.path_for(storage.cache_folder() / "kernels", key).with_suffix(".record")


def read_record(key: str) -> Any:
    """Returns None if the record is absent or damaged."""
    return atomic_cache.read_record(_record_path(key))


def write_record(key: str, record: Any) -> None:
    with contextlib.suppress(OSError):
        atomic_cache.write_record(_record_path(key), record)
