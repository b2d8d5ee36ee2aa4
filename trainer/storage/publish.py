"""Replace a whole folder so that a kill never leaves a mixture that looks complete."""

import contextlib
import errno
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.storage import files, local, scratch
from trainer.storage.paths import is_remote, join, refuse_other_schemes
from trainer.storage.write_errors import naming


@contextlib.contextmanager
def publishing(
    destination: str, last: str | None = None, keep: Callable[[str], bool] = lambda name: False
) -> Iterator[Path]:
    """Yields an empty local folder that replaces `destination` when the block succeeds.

    Existing files that `keep` accepts stay, unless the new folder has the same names. If any stay, or on
    GCS, one rename cannot do it. Then `last` is removed first and written last, as a commit marker.
    """
    refuse_other_schemes(destination)
    remote = is_remote(destination)
    parent = Path(tempfile.gettempdir()) if remote else Path(destination).resolve().parent
    with naming(str(parent) if remote else destination), scratch.scratch_folder(parent) as staged:
        yield staged
        names = files.list_files(str(staged))
        if last is not None and last not in names:
            raise ValueError(f"{last} was to complete {destination}, but was not written.")
        others = [name for name in _list_files_and_links(destination) if name not in names]
        stale = [name for name in others if not keep(name)]
        if remote or stale != others:
            _replace_file_by_file(staged, destination, last, stale)
        else:
            _rename(staged, Path(destination).resolve())


def _list_files_and_links(folder: str) -> list[str]:
    links = [] if is_remote(folder) else [path for path in Path(folder).rglob("*") if path.is_symlink()]
    return sorted({*files.list_files(folder), *(str(link.relative_to(folder)) for link in links)})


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
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # These mean that we lost a race.
                raise
    local.flush(target.parent)


def _replace_file_by_file(staged: Path, destination: str, last: str | None, stale: list[str]) -> None:
    for name in [last, *stale] if last else stale:
        files.remove(join(destination, name))
    put = files.upload if is_remote(destination) else local.move
    for name in sorted(files.list_files(str(staged)), key=lambda name: name == last):
        put(staged / name, join(destination, name))
