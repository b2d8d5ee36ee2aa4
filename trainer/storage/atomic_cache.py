"""Checksummed cache entries that several processes can share, and that a kill cannot leave half written.

A record is one JSON value in a file. An entry is a folder of files, with a record of their checksums.
Both appear by a rename, and count as absent if they are damaged later.
"""

import contextlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.storage import local, scratch
from trainer.storage.checksums import digest

logger = logging.getLogger("trainer")

_CONTENTS = ".trainer-contents"  # the record in an entry's folder


def path_for(root: Path, key: Any) -> Path:
    return root / digest(key)[:32]


def read_record(path: Path) -> Any:
    """Returns None if the record is absent or damaged."""
    with contextlib.suppress(OSError, UnicodeDecodeError):
        checksum, _, text = path.read_text().partition("\n")
        if checksum == digest(text):
            return json.loads(text)
    return None


def write_record(path: Path, value: Any) -> None:
    text = json.dumps(value)
    local.write_bytes(str(path), f"{digest(text)}\n{text}".encode())


def _digest_files(folder: Path) -> str:
    names = [name for name in local.list_files(str(folder)) if name != _CONTENTS]
    return digest({name: local.checksum(str(folder / name)) for name in names})


def read_entry(folder: Path) -> dict[str, Any] | None:
    """Returns the entry's record, or None if any of its files is missing or damaged."""
    record = read_record(folder / _CONTENTS)
    with contextlib.suppress(OSError):
        if record and record["files"] == _digest_files(folder):
            return record
    return None


def get_or_build(
    folder: Path,
    build: Callable[[Path], Any],
    damage_warning: str,
    explain_errors: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> Any:
    """Returns the JSON value that `build` returned when it filled the entry, now or in an earlier run.

    `explain_errors` wraps the cache's own file operations, but not `build`.
    """
    if record := read_entry(folder):
        return record["value"]
    with contextlib.ExitStack() as stack:
        with explain_errors():
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The rename is what makes this safe. The lock only saves each worker from building its own copy.
            scratch.lock(stack.enter_context(folder.with_suffix(".lock").open("ab")), wait=True)
            if record := read_entry(folder):
                return record["value"]
            if (folder / _CONTENTS).exists():
                logger.warning("%s", damage_warning)
            local.remove(str(folder))
            staged = stack.enter_context(scratch.scratch_folder(folder.parent))
        value = json.loads(json.dumps(build(staged)))  # Tuples become lists, as they do for later readers.
        with explain_errors():
            write_record(staged / _CONTENTS, {"value": value, "files": _digest_files(staged)})
            try:
                staged.rename(folder)
            except OSError:
                if not folder.exists():  # On a file system without locks, another process may be first.
                    raise
    return value
