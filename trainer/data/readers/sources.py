"""From a user's path to local files, and from a file to its bytes."""

import contextlib
import errno
import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, cast

from trainer import storage
from trainer.errors import UserError, suggestion

_GZIP = b"\x1f\x8b"
_UNSUPPORTED = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as a plain .xlsx or as CSV",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"BZh\d1AY&SY": "compressed with bzip2. Unpack it, or use gzip",
    rb"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    rb".{257}ustar[ \0]": "a tar archive. Unpack it, and name the file or folder inside",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet",
    rb"\{\\rtf": "rich text. Save it as plain text",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def source_files(path: str) -> list[Path]:
    """The local files behind a file, a glob of shards or a folder, in sorted order."""
    files = [file for match in locate(path) for file in (files_under(match) if match.is_dir() else [match])]
    if not files:
        raise UserError(f"{path} holds no files. Name a data file, a glob of shards or a folder of them.")
    if not any(file.stat().st_size for file in files):
        raise UserError(f"{path} is empty. Save or export the data again.")
    return files


def locate(path: str) -> list[Path]:
    """What a path or glob names, as local files and folders."""
    if storage.is_remote(path):
        names = sorted(storage.glob(path)) if glob.has_magic(path) else []
        if not names and (storage.exists(path) or storage.is_folder(path)):
            names = [path]
        matches = [storage.local_copy(name) for name in names]
    else:
        local = os.path.expanduser(path)
        # A name that exists is no pattern, even with brackets in it.
        names = [local] if os.path.exists(local) else sorted(glob.glob(local, recursive=True))
        if "**" in local:
            names = [name for name in names if os.path.isfile(name)]
        matches = [Path(name) for name in names]
    if not matches:
        raise _missing(path)
    for match in matches:
        if not match.is_file() and not match.is_dir():
            raise UserError(f"{match} is not a regular file. Data is read more than once: save it to a file.")
    return matches


def _missing(path: str) -> UserError:
    if glob.has_magic(path):
        return UserError(f"No file matches {path}. Check the pattern.")
    hint = "Check the path."
    with contextlib.suppress(OSError):
        closest = suggestion(Path(path).name, os.listdir(Path(path).parent))
        if closest.startswith("Did you mean"):
            hint = closest
    return UserError(f"{path} does not exist. {hint}")


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("_SUCCESS", "__MACOSX", "Thumbs.db", "desktop.ini")


def files_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.")

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _is_clutter(name)]
        files += [Path(parent, name) for name in names if not _is_clutter(name)]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is a broken link or not a regular file. Repair or remove it.")
    return sorted(files)


def extension(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_bytes(file: Path) -> Iterator[BinaryIO]:
    """The file's content, unpacked when it is gzip, whatever its name."""
    try:
        with file.open("rb") as stream:
            if stream.peek(2)[:2] == _GZIP:
                with gzip.open(stream) as unpacked:
                    yield cast(BinaryIO, unpacked)
            else:
                yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{file} is a damaged or cut-off gzip file ({error}). Copy it again.") from error
    except OSError as error:
        remedy = "Check its permissions" if error.errno == errno.EACCES else "Copy it again"
        raise UserError(f"{file} cannot be read: {error.strerror or error}. {remedy}.") from error


def container(file: Path) -> Literal["parquet", "xlsx", "text", "empty"]:
    with open_bytes(file) as stream:
        start = stream.read(512)
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if start.startswith(b"PK\x03\x04"):
        return "xlsx"
    for signature, problem in _UNSUPPORTED.items():
        if re.match(signature, start, re.DOTALL):
            raise UserError(f"{file} is {problem}.")
    return "text" if start else "empty"
