"""Reads the mock's counters. README.md lists their names."""

import collections
import ctypes
import functools
import os
from pathlib import Path


def counts() -> collections.Counter[str]:
    """This process's totals so far. Subtract an earlier result to get those of a step."""
    return _parse(_library().mock_cuda_counts().decode())


def read_counts(folder: str | os.PathLike[str], pid: int | None = None) -> collections.Counter[str]:
    """The totals that one process, or else all, left in the folder MOCK_CUDA_LOGS on exit."""
    paths = list(Path(folder).glob(f"counts.{pid or '*'}"))
    if not paths:
        # Empty counts would pass for a run with no refusals.
        raise FileNotFoundError(f"{folder} has no counts. A process that is killed or aborts leaves none.")
    return _parse("".join(path.read_text() for path in paths))


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
        library.mock_cuda_counts.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise RuntimeError("This process was not started with build.environment().") from error
    return library


def _parse(text: str) -> collections.Counter[str]:
    totals: collections.Counter[str] = collections.Counter()
    for line in text.splitlines():
        name, _, value = line.rpartition(" ")
        totals[name] += int(value)  # Several places in the mock may count under one name.
    return totals
