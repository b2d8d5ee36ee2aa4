"""From a user's path to local files, and from a file to its bytes."""

import contextlib
import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import Any

import google_crc32c

from trainer import storage
from trainer.data.readers import saved_datasets
from trainer.errors import UserError, suggestion

_CLUTTER = re.compile(r"\..*|~\$.*|_SUCCESS|__MACOSX|Thumbs\.db|desktop\.ini")
_UNSUPPORTED = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as a plain .xlsx or as CSV",
    rb"%PDF-|\{\\rtf": "a PDF or rich text. Save it as plain text",
    rb"BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar[ \0]": "an archive other than gzip. Unpack it",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}

SPOOLED_KEY = "rows from Python, format"
_SIGNATURES = {
    "parquet": (b"PAR1\x15",),
    "xlsx": (b"PK\x03\x04",),
    "arrow": (b"ARROW1", b"\xff\xff\xff\xff"),
    "spooled": (f'{{"{SPOOLED_KEY}"'.encode(),),
}
_GZIP = b"\x1f\x8b"

# While a job runs on data in memory: the file for each of its names.
stand_ins: ContextVar[Mapping[str, Path]] = ContextVar("stand_ins", default=MappingProxyType({}))


def source_files(path: str) -> list[Path]:
    """The local files behind a file, a glob of shards or a folder, in sorted order."""
    files = [file for match in locate(path) for file in _files_under(match)]
    if not any(file.stat().st_size for file in files):
        raise UserError(f"{path} {'is empty' if files else 'holds no files'}. Save or export the data again.")
    return files


def locate(path: str) -> list[Path]:
    """What a path or glob names, as local files and folders. A name that exists is no pattern."""
    if path in stand_ins.get():
        return [stand_ins.get()[path]]
    if re.fullmatch(r'data\[".+"\]', path):
        raise UserError(f"{path} stands for data in memory. Pass that to trainer.run again, or name a file.")
    local = os.path.expanduser(path)
    if storage.is_remote(path):
        names = sorted(storage.glob(path)) if glob.has_magic(path) else []
        if not names and (storage.exists(path) or storage.is_folder(path)):
            names = [path]
    else:
        names = [local] if os.path.exists(local) else sorted(glob.glob(local, recursive=True))
        names = [name for name in names if "**" not in local or os.path.isfile(name)]
    if not names and glob.has_magic(path):
        raise UserError(f"No file matches {path}. Check the pattern.")
    if not names:
        hint = suggestion(Path(local).name, glob.glob("*", root_dir=Path(local).parent))
        raise UserError(f"{path} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}")
    return [storage.local_copy(name) if storage.is_remote(name) else Path(name) for name in names]


def _files_under(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"{path} is not a regular file. Data is read more than once: save it to a file.")
    if not os.access(path, os.R_OK | os.X_OK):
        raise UserError(f"{path} cannot be read. Check its permissions.")
    if (saved := saved_datasets.data_files(path)) is not None:
        return saved
    children = sorted(name for name in os.listdir(path) if not _CLUTTER.fullmatch(name))
    return [file for name in children for file in _files_under(path / name)]


def extension(file: Path) -> str:
    return os.path.splitext(file.name.lower().removesuffix(".gz"))[1]


@contextlib.contextmanager
def open_bytes(file: Path) -> Iterator[Any]:
    """The file's content, unpacked when it is gzip, whatever its name."""
    try:
        with file.open("rb") as stream:
            yield gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(_GZIP) else stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{file} is a damaged or cut-off gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error}). Check its permissions, or copy it.") from error


def is_gzip(file: Path) -> bool:
    with open_bytes(file) as stream:
        return isinstance(stream, gzip.GzipFile)


def _starts_a_tfrecord(start: bytes) -> bool:
    """The format has no signature, but starts with a length and its masked checksum."""
    checksum = google_crc32c.value(start[:8])
    masked = ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32
    return start[8:12] == masked.to_bytes(4, "little")


def container(file: Path) -> str:
    """The kind of file, or "text". A damaged start leaves only its name to go by."""
    with open_bytes(file) as stream:
        start = stream.read(512)
    if _starts_a_tfrecord(start):
        return "tfrecord"
    for signature, problem in _UNSUPPORTED.items():
        if re.match(signature, start, re.DOTALL):
            raise UserError(f"{file} is {problem}.")
    for kind, signatures in _SIGNATURES.items():
        if start.startswith(signatures):
            return kind
    by_name = re.match(r"\.(tfrecord|arrow)", extension(file))
    return by_name[1] if by_name and start else "text"
