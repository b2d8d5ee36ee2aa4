"""Path strings. pathlib cannot hold gs:// paths, since it collapses the double slash."""

import posixpath
import re

from trainer.errors import UserError

SCHEME = "gs://"
join = posixpath.join


def is_remote(path: str) -> bool:
    return path.startswith(SCHEME)


def is_hidden(name: str) -> bool:
    """Whether any part of a relative path starts with a dot."""
    return any(part.startswith(".") for part in name.split("/"))


def split(path: str) -> tuple[str, str]:
    """The bucket and the object name of a gs:// path."""
    bucket, _, name = path.removeprefix(SCHEME).partition("/")
    if not re.fullmatch(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?", bucket):
        raise UserError(f"{path} names no valid bucket. Write gs://bucket/folder, the bucket in lower case.")
    return bucket, name.rstrip("/")


def refuse_other_schemes(path: str) -> None:
    """Without this, s3://bucket/run would become a local folder called "s3:"."""
    if not is_remote(path) and re.match(r"[A-Za-z][A-Za-z0-9+]*://|gs:/", path):
        raise UserError(f"{path} is neither a local path nor of the form gs://bucket/folder.")
