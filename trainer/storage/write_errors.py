"""Adds the path to disk-full errors, which Python and the libraries raise without one."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from trainer.storage import scratch

_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def _find_disk_errno(error: Exception) -> int | None:
    if isinstance(error, OSError):
        return error.errno if error.errno in _DISK_ERRNOS else None
    # safetensors and tokenizers raise their own exceptions, with Rust's text for the errno.
    if found := re.search(r"\(os error (\d+)\)", str(error)):
        return int(found[1])
    if type(error).__module__.startswith("tensorflow."):
        return next((number for number in _DISK_ERRNOS if os.strerror(number) in str(error)), None)
    return None


@contextlib.contextmanager
def annotate_disk_errors(path: str) -> Iterator[None]:
    """Raises a disk error again as an OSError about `path`, unless it names a non-temporary file."""
    try:
        yield
    except Exception as error:
        number = _find_disk_errno(error)
        named = getattr(error, "filename", None)
        if number is None or (named and scratch.PREFIX not in str(named)):
            raise
        raise OSError(number, os.strerror(number), path) from error
