"""Holds a job to one version of the user's files.

A job reads its files only while it starts. Nothing is copied: the files are looked at again after each
reading, and if they have changed, what was read is thrown away and the job starts over.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

from trainer.data import readers
from trainer.data.cache import digest, file_digest
from trainer.errors import UserError

logger = logging.getLogger("trainer")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

ATTEMPTS = 3
# Two writes within one tick of the file system's clock leave the same timestamp.
_TICK_NANOSECONDS = 2 * 10**9


class Edited(UserError):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} keeps changing while it is read. Finish writing it, or name a copy.")
        self.path = path


class _Stamp(NamedTuple):
    """What any edit of a file changes, even one that keeps its size and puts its date back."""

    inode: int
    size: int
    changed_ns: int


def _stamps(path: str) -> dict[Path, _Stamp]:
    stats = {file: file.stat() for file in readers.source_files(path)}
    return {file: _Stamp(stat.st_ino, stat.st_size, stat.st_ctime_ns) for file, stat in stats.items()}


class Version:
    """The files behind one path, as they were when this was made."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._stamped_at = time.time_ns()
        self._stamps = _stamps(path)
        # Beside their content, this is all that decides how the files are read.
        self.layout = [[each.file.suffixes, *each[1:]] for each in readers.list_sources(path)]
        try:
            self.digests = {file: file_digest(file) for file in self._stamps}
        except FileNotFoundError:
            raise Edited(path) from None

    def _is_current(self) -> bool:
        now = time.time_ns()
        if _stamps(self.path) != self._stamps:
            return False
        for file, stamp in self._stamps.items():
            could_hide_an_edit = abs(self._stamped_at - stamp.changed_ns) < _TICK_NANOSECONDS
            if could_hide_an_edit and file_digest(file) != self.digests[file]:
                return False
        self._stamped_at = now
        return True

    def confirm(self) -> None:
        with contextlib.suppress(FileNotFoundError, UserError):  # removed, or emptied for rewriting
            if self._is_current():
                return
        raise Edited(self.path)


def fingerprint(texts: Version, targets: Version | None) -> str:
    """Of the content, so that the files may move. A run's checkpoints hold it, so it must not change."""
    # A file's folder is its class when there is a folder for each.
    foldered = len({file.parent for file in texts.digests}) > 1
    files = [*texts.digests.items(), *(targets.digests.items() if targets else [])]
    return digest([(file.parent.name if foldered else "", content) for file, content in files])


@contextlib.contextmanager
def unchanged(versions: list[Version]) -> Iterator[None]:
    """Raises Edited unless the block read these very versions. A half-written file is no fault of its own."""
    try:
        yield
    except Exception:
        for version in versions:
            version.confirm()
        raise
    for version in versions:
        version.confirm()


def again_if_edited(start: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For the function that does all of a job's reading."""

    @functools.wraps(start)
    def attempts(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for _ in range(ATTEMPTS - 1):
            try:
                return start(*arguments, **options)
            except Edited as edited:
                logger.warning("%s changed while it was read, so it is read again.", edited.path)
        return start(*arguments, **options)

    return attempts
