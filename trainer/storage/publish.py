"""Replace a whole folder so that a kill never leaves a mixture that looks complete."""

import contextlib
import errno
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trainer.storage import files, local, scratch
from trainer.storage.paths import is_remote, join, refuse_other_schemes


@contextlib.contextmanager
def _as_os_errors(destination: str) -> Iterator[None]:
    """safetensors and tokenizers report a full disk in exceptions of their own, in Rust's words."""
    try:
        yield
    except Exception as error:
        if not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), destination) from error


@contextlib.contextmanager
def publishing(destination: str, last: str | None = None) -> Iterator[Path]:
    """An empty local folder that replaces `destination` when the block succeeds.

    GCS cannot rename a folder, so there the file `last` is what says that the folder is whole.
    """
    refuse_other_schemes(destination)
    if is_remote(destination):
        with scratch.scratch_folder() as staged, _as_os_errors(destination):
            yield staged
            _upload(staged, destination, last)
    else:
        target = Path(destination).resolve()
        with scratch.scratch_folder(target.parent) as staged, _as_os_errors(destination):
            yield staged
            _rename(staged, target)


def _rename(staged: Path, target: Path) -> None:
    for path in (*staged.rglob("*"), staged):
        local.flush(path)
    for attempt in itertools.count():
        # The old folder goes into the scratch area in one move, and is deleted with it.
        with contextlib.suppress(FileNotFoundError):
            target.rename(staged.with_name(f"replaced-{attempt}"))
        try:
            staged.rename(target)
            break
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Else another process got in between.
                raise
    local.flush(target.parent)


def _upload(staged: Path, destination: str, last: str | None) -> None:
    from trainer.storage import gcs

    names = files.list_files(str(staged))
    if last is not None:
        if last not in names:
            raise ValueError(f"{last} was to complete {destination}, but was not written.")
        gcs.delete(join(destination, last))
    for name in files.list_files(destination):
        if name not in names:
            gcs.delete(join(destination, name))
    for name in sorted(names, key=lambda name: name == last):
        files.upload(staged / name, join(destination, name))
