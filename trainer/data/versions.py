"""Makes sure that a job reads one version of the user's files.

A job reads its files only while it starts. They are not copied. Instead they are checked after each pass, and
if they have changed, the job discards what it read and starts again.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

from trainer.data import readers
from trainer.data.files import hub
from trainer.errors import UserError
from trainer.storage.checksums import TICK_NANOSECONDS, FileVersion, digest, file_digest

logger = logging.getLogger("trainer")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

ATTEMPTS = 3


class FileChanged(UserError):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} keeps changing while it is read. Finish writing it, or name a copy.")
        self.path = path


def _stamps(path: str) -> dict[Path, FileVersion]:
    return {file: FileVersion.of(file.stat()) for file in readers.source_files(path)}


class Version:
    """The files behind one path, as they were when this was made."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._stamped_at = time.time_ns()
        self._stamps = _stamps(path)
        # Apart from the content, only these names affect how the files are read.
        self.layout = [[each.file.suffixes, *each[1:]] for each in readers.list_sources(path)]
        on_hub = hub.parse(path)
        # The commit stands for the content, since each release of datasets may write other Arrow files.
        self.commit = path if on_hub and not on_hub.files else None
        try:
            self.digests = {file: file_digest(file) for file in self._stamps}
        except FileNotFoundError:
            raise FileChanged(path) from None

    def _is_current(self) -> bool:
        now = time.time_ns()
        if _stamps(self.path) != self._stamps:
            return False
        for file, stamp in self._stamps.items():
            could_hide_an_edit = abs(self._stamped_at - stamp.changed_ns) < TICK_NANOSECONDS
            if could_hide_an_edit and file_digest(file) != self.digests[file]:
                return False
        self._stamped_at = now
        return True

    def confirm(self) -> None:
        with contextlib.suppress(FileNotFoundError, UserError):  # removed, or emptied for rewriting
            if self._is_current():
                return
        raise FileChanged(self.path)


def fingerprint(texts: Version, targets: Version | None) -> str:
    """A digest of the content, so that files may move. Checkpoints store it, so it must not change."""
    if texts.commit and not targets:
        return digest(texts.commit)
    # With a folder for each class, the folder's name is the label, so it counts as content.
    foldered = len({file.parent for file in texts.digests}) > 1
    files = [*texts.digests.items(), *(targets.digests.items() if targets else [])]
    return digest([(file.parent.name if foldered else "", content) for file, content in files])


@contextlib.contextmanager
def unchanged(versions: list[Version]) -> Iterator[None]:
    """Raises FileChanged if a file changed during the block, in place of any error that this caused."""
    try:
        yield
    except Exception:
        for version in versions:
            version.confirm()
        raise
    for version in versions:
        version.confirm()


def again_if_edited(start: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates the function that does all of a job's reading, to retry it if a file changes."""

    @functools.wraps(start)
    def attempts(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for _ in range(ATTEMPTS - 1):
            try:
                return start(*arguments, **options)
            except FileChanged as change:
                logger.warning("%s changed while it was read, so it is read again.", change.path)
        return start(*arguments, **options)

    return attempts
