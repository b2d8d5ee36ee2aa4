"""A digest of the trainer's and the task's code, so that changed code never meets a stale cache."""

import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.storage import checksums
from trainer.tasks.base import Task


@functools.cache
def _own_code() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return checksums.digest([checksums.file_digest(file) for file in files])


def _files_defining(definition: Any) -> Iterator[str]:
    """A class's methods are asked too: `exec` can put a class into a module that has a file."""
    if inspect.isclass(definition):
        yield getattr(sys.modules.get(definition.__module__), "__file__", None) or ""
        functions = [each for each in vars(definition).values() if inspect.isfunction(each)]
    else:
        functions = [definition] if inspect.isfunction(definition) else []
    for function in functions:
        yield inspect.unwrap(function).__code__.co_filename


def code_digest(task: Task) -> str | None:
    """None if some of the task is in no file, as in a notebook or under `python -c`."""
    *classes, _ = type(task).__mro__
    definitions = [*classes, task.config.run.task]
    files = sorted({Path(file) for each in definitions for file in _files_defining(each)})
    if not all(file.is_file() for file in files):
        return None
    return checksums.digest([_own_code(), *map(checksums.file_digest, files)])
