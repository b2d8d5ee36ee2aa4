"""The token cache: examples are encoded once, then read from memory-mapped files."""

import contextlib
import copy
import fcntl
import hashlib
import json
import logging
import mmap
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer import storage
from trainer.data.examples import Examples, spans, stream_of
from trainer.errors import UserError

logger = logging.getLogger("trainer")

FORMAT = 2  # part of every key, so a new format builds a new cache
_MARKER = "contents.json"
_READS_BETWEEN_RELEASES = 2048


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(folder: Path, value: Any) -> str:
    """Changes with any byte of the folder's files, and with the value that describes them."""
    checksums = {file.name: storage.file_checksum(file) for file in folder.iterdir() if file.name != _MARKER}
    return digest([value, checksums])


def _whole_contents(folder: Path) -> dict[str, Any] | None:
    if not (folder / _MARKER).exists():
        return None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        contents = json.loads((folder / _MARKER).read_bytes())
        if contents["seal"] == _seal(folder, contents["value"]):
            return contents
    logger.warning("The token cache %s is damaged, so it is built again.", folder)
    return None


def is_cached(root: Path, key: Any) -> bool:
    return _whole_contents(_folder_for(root, key)) is not None


def _folder_for(root: Path, key: Any) -> Path:
    return root / digest([FORMAT, key])[:32]


@contextlib.contextmanager
def _writing_to(root: Path) -> Iterator[None]:
    """Only for the cache's own files. An error of the task that fills them is reported as itself."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {root}: {error}. "
            "Set the environment variable TRAINER_CACHE to a writable folder with room."
        ) from error


def cached(root: Path, key: Any, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """A folder that `build` filled, and the JSON value that it returned. Built once for all processes."""
    folder = _folder_for(root, key)
    with contextlib.ExitStack() as locked:
        with _writing_to(root):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(locked.enter_context(folder.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
            if contents := _whole_contents(folder):
                return folder, contents["value"]
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(mode=0o700)
        try:
            value = json.loads(json.dumps(build(folder)))
            with _writing_to(root):
                (folder / _MARKER).write_text(json.dumps({"value": value, "seal": _seal(folder, value)}))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)  # it may be what fills the disk
            raise
        return folder, value


def _append(folder: Path, name: str, values: np.ndarray) -> None:
    with _writing_to(folder.parent), (folder / name.replace("/", ".")).open("ab") as file:
        file.write(values.tobytes())


def _convert_to_floats(folder: Path, name: str, dtype: str) -> None:
    file = folder / name.replace("/", ".")
    converted = file.with_name(f"{file.name}.floats")
    with _writing_to(folder.parent):
        with file.open("rb") as source, converted.open("wb") as target:
            while block := source.read(1 << 24):
                target.write(np.frombuffer(block, dtype).astype(np.float32).tobytes())
        converted.replace(file)


def _check_same_fields(chunk: Examples, layout: dict[str, Any]) -> None:
    shapes = {name: values.shape[1:] for name, values in chunk.fields.items()}
    earlier = {name: shape for name, (_, shape) in layout["fields"].items()} or shapes
    if differing := {name for name, _ in shapes.items() ^ earlier.items()}:
        raise UserError(
            f"The field {min(differing)} is missing or has another shape in some of a file's examples. "
            "A task's encode must give the same fields each time."
        )


def write_examples(folder: Path, chunks: Iterable[Examples]) -> dict[str, Any]:
    """Appends the chunks to a file a field, and returns what `TokenCache` needs to open them."""
    layout: dict[str, Any] = {"count": 0, "fields": {}, "streams": {}}
    for chunk in filter(len, chunks):
        chunk.check_lengths(chunk.fields)
        _check_same_fields(chunk, layout)
        layout["count"] += len(chunk)
        for name, values in chunk.fields.items():
            dtype, shape = layout["fields"].setdefault(name, (values.dtype.name, values.shape[1:]))
            if values.dtype.kind == "f" and np.dtype(dtype).kind != "f":  # The first values were all whole.
                _convert_to_floats(folder, name, dtype)
                dtype = "float32"
                layout["fields"][name] = (dtype, shape)
            _append(folder, name, values.astype(dtype, casting="same_kind"))
        for stream, lengths in chunk.lengths.items():
            if stream not in layout["streams"]:
                layout["streams"][stream] = {"total": 0, "shortest": int(lengths[0]), "longest": 0}
                _append(folder, stream, np.zeros(1, np.int64))
            sizes = layout["streams"][stream]
            _append(folder, stream, sizes["total"] + np.cumsum(lengths, dtype=np.int64))
            sizes["total"] += int(lengths.sum())
            sizes["shortest"] = min(sizes["shortest"], int(lengths.min()))
            sizes["longest"] = max(sizes["longest"], int(lengths.max()))
    return layout


class TokenCache:
    """Random access to the examples of one file, or to those of them in `subset`."""

    def __init__(self, folder: Path, layout: dict[str, Any], subset: np.ndarray | None = None) -> None:
        self.folder = folder
        self.layout = layout
        self.subset = subset
        self.streams: dict[str, dict[str, int]] = layout["streams"]
        self._maps: list[mmap.mmap] = []
        self._reads = 0
        self._offsets = {stream: self._map(stream, "int64", []) for stream in self.streams}
        self.fields = {name: self._map(name, *kind) for name, kind in layout["fields"].items()}

    def _map(self, name: str, dtype: str, shape: list[int]) -> np.ndarray:
        with (self.folder / name.replace("/", ".")).open("rb") as file:
            if not file.seek(0, 2):
                return np.zeros([0, *shape], dtype)
            self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return np.frombuffer(self._maps[-1], dtype).reshape(-1, *shape)

    def __len__(self) -> int:
        return self.layout["count"] if self.subset is None else len(self.subset)

    def content_digest(self) -> str:
        """Changes with any of these examples, and with which of them are in the subset."""
        # The digests of the texts only serve to choose the subset.
        names = [name for name in (*self.streams, *self.fields) if name != "examples/digest"]
        checksums = {name: storage.file_checksum(self.folder / name.replace("/", ".")) for name in names}
        subset = None if self.subset is None else hashlib.sha256(self.subset.tobytes()).hexdigest()
        return digest([checksums, subset])

    def only(self, subset: np.ndarray | None) -> "TokenCache":
        view = copy.copy(self)
        view.subset = subset
        return view

    def with_streams(self, renamed: dict[str, str]) -> "TokenCache":
        """Those streams alone, under their new names."""
        view = copy.copy(self)
        view.streams = {renamed[old]: sizes for old, sizes in self.streams.items() if old in renamed}
        view._offsets = {renamed[old]: offsets for old, offsets in self._offsets.items() if old in renamed}
        view.fields = {
            renamed[stream_of(name)] + name.removeprefix(stream_of(name)): values
            for name, values in self.fields.items()
            if stream_of(name) in renamed
        }
        return view

    def joined(self, other: "TokenCache") -> "TokenCache":
        """With the fields of another cache of the same examples."""
        view = copy.copy(self)
        view.fields = self.fields | other.fields
        view._maps = self._maps + other._maps
        return view

    def column(self, field: str) -> np.ndarray:
        """One `examples/` field, for all examples."""
        return self.fields[field] if self.subset is None else self.fields[field][self.subset]

    def take(self, which: np.ndarray) -> Examples:
        """The chosen examples, with their place in the file's cache as `examples/index`."""
        which = which if self.subset is None else self.subset[which]
        lengths = {stream: offsets[which + 1] - offsets[which] for stream, offsets in self._offsets.items()}
        entries = {stream: spans(self._offsets[stream][which], lengths[stream]) for stream in lengths}
        fields = {name: values[entries.get(stream_of(name), which)] for name, values in self.fields.items()}
        self._reads += len(which)
        if self._reads >= _READS_BETWEEN_RELEASES:
            # Mapped pages count as this process's memory until it lets go of them.
            self._reads = 0
            for mapped in self._maps:
                mapped.madvise(mmap.MADV_DONTNEED)
        return Examples(fields, lengths).updated({"examples/index": which})
