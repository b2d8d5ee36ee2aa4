"""Temporary folders. Those that a killed process leaves are removed when the next one is made beside them.

Each is locked while in use. The lock ends with its process, so an unlocked folder has been abandoned.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PREFIX = ".trainer-partial-"
_CONTENTS = re.compile(r"lock|content|replaced-\d+")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def lock(file: IO, wait: bool) -> bool:
    """Lock a file until it is closed. False on a file system without locks; BlockingIOError when held."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return False
        raise
    return True


def remove_abandoned(parent: Path) -> None:
    """Remove the scratch folders that dead processes of this user left in `parent`."""
    for folder in parent.glob(PREFIX + "*"):
        with contextlib.suppress(OSError):
            if folder.is_symlink() or folder.stat().st_uid != os.getuid():
                continue
            if not all(map(_CONTENTS.fullmatch, os.listdir(folder))):  # It is someone else's folder.
                continue
            with (folder / "lock").open("ab") as file:
                if lock(file, wait=False):
                    shutil.rmtree(folder)


def _create_locked(parent: Path) -> tuple[Path, IO]:
    while True:
        folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        # Another process may remove the folder as abandoned before it is locked.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as closing:
            file = closing.enter_context((folder / "lock").open("ab"))
            lock(file, wait=True)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(folder / "lock")):
                closing.pop_all()
                return folder, file


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder under `parent` (or the temporary folder). It may be renamed to keep it."""
    parent = parent or Path(tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    folder, file = _create_locked(parent)
    try:
        with file:
            (folder / "content").mkdir()
            yield folder / "content"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
