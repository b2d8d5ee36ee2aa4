"""The token cache: examples are encoded once, then read from memory-mapped files."""

import contextlib
import copy
import hashlib
import mmap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer import storage
from trainer.data.examples import Examples, spans, stream_of
from trainer.errors import UserError
from trainer.storage import atomic_cache
from trainer.storage.checksums import digest

FORMAT = 2  # part of every key, so a new format builds a new cache
_READS_BETWEEN_RELEASES = 2048


def is_cached(root: Path, key: Any) -> bool:
    return atomic_cache.read_entry(atomic_cache.path_for(root, [FORMAT, key])) is not None


@contextlib.contextmanager
def _explain_write_errors(root: Path) -> Iterator[None]:
    """Wraps only the cache's own writes, so that an OSError in a task's code is not blamed on the cache."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {root}: {error}. "
            "Set the environment variable TRAINER_CACHE to a writable folder with room."
        ) from error


def cached(root: Path, key: Any, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """Returns the folder that `build` filled and its JSON result. Only one process builds it."""
    folder = atomic_cache.path_for(root, [FORMAT, key])
    warning = f"The token cache {folder} is damaged, so it is built again."
    return folder, atomic_cache.get_or_build(folder, build, warning, lambda: _explain_write_errors(root))


def _field_path(folder: Path, name: str) -> Path:
    return folder / name.replace("/", ".")


def _append(folder: Path, name: str, values: np.ndarray) -> None:
    with _explain_write_errors(folder.parents[1]), _field_path(folder, name).open("ab") as file:
        file.write(values.tobytes())


def _convert_to_floats(folder: Path, name: str, dtype: str) -> None:
    file = _field_path(folder, name)
    converted = file.with_name(f"{file.name}.floats")
    with _explain_write_errors(folder.parents[1]):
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
    """Writes one file for each field, and returns the layout that `TokenCache` needs to open them.

    `folder` is a scratch folder, which lies two levels below the cache's root.
    """
    layout: dict[str, Any] = {"count": 0, "fields": {}, "streams": {}}
    for chunk in filter(len, chunks):
        chunk.check_lengths(chunk.fields)
        _check_same_fields(chunk, layout)
        layout["count"] += len(chunk)
        for name, values in chunk.fields.items():
            dtype, shape = layout["fields"].setdefault(name, (values.dtype.name, values.shape[1:]))
            if values.dtype.kind == "f" and np.dtype(dtype).kind != "f":  # Earlier chunks had only integers.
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

    @classmethod
    def in_memory(cls, chunks: Iterable[Examples]) -> "TokenCache":
        """For examples that are used once, where files would cost more than the model's pass."""
        chunks = list(filter(len, chunks))
        cache = cls(Path(), {"count": sum(map(len, chunks)), "fields": {}, "streams": {}})
        for chunk in chunks:
            chunk.check_lengths(chunk.fields)
            _check_same_fields(chunk, cache.layout)
            cache.layout["fields"] = {
                name: (each.dtype.name, each.shape[1:]) for name, each in chunk.fields.items()
            }
        for name in cache.layout["fields"]:
            joined = np.concatenate([chunk[name] for chunk in chunks])
            cache.fields[name] = joined.astype(np.float32) if joined.dtype.kind == "f" else joined
        for stream in chunks[0].lengths if chunks else ():
            lengths = np.concatenate([chunk.lengths[stream] for chunk in chunks])
            cache._offsets[stream] = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            sizes = {"total": lengths.sum(), "shortest": lengths.min(), "longest": lengths.max()}
            cache.streams[stream] = {name: int(size) for name, size in sizes.items()}
        return cache

    def _map(self, name: str, dtype: str, shape: list[int]) -> np.ndarray:
        with _field_path(self.folder, name).open("rb") as file:
            if not file.seek(0, 2):
                return np.zeros([0, *shape], dtype)
            self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return np.frombuffer(self._maps[-1], dtype).reshape(-1, *shape)

    def __len__(self) -> int:
        return self.layout["count"] if self.subset is None else len(self.subset)

    def content_digest(self) -> str:
        """A digest of the examples' contents and of which ones are in the subset."""
        # The texts' digests are left out, since they are used only to choose the subset.
        names = [name for name in (*self.streams, *self.fields) if name != "examples/digest"]
        checksums = {name: storage.file_checksum(_field_path(self.folder, name)) for name in names}
        subset = None if self.subset is None else hashlib.sha256(self.subset.tobytes()).hexdigest()
        return digest([checksums, subset])

    def only(self, subset: np.ndarray | None) -> "TokenCache":
        view = copy.copy(self)
        view.subset = subset
        return view

    def with_streams(self, renamed: dict[str, str]) -> "TokenCache":
        """Returns a view that has only the streams in `renamed`, under their new names."""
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
        """Returns a view that also has the fields of another cache of the same examples."""
        view = copy.copy(self)
        view.fields = self.fields | other.fields
        view._maps = self._maps + other._maps
        return view

    def column(self, field: str) -> np.ndarray:
        """One `examples/` field, for all examples."""
        return self.fields[field] if self.subset is None else self.fields[field][self.subset]

    def take(self, which: np.ndarray) -> Examples:
        """The chosen examples, with their indices in the whole cache as `examples/index`."""
        which = which if self.subset is None else self.subset[which]
        lengths = {stream: offsets[which + 1] - offsets[which] for stream, offsets in self._offsets.items()}
        entries = {stream: spans(self._offsets[stream][which], lengths[stream]) for stream in lengths}
        fields = {name: values[entries.get(stream_of(name), which)] for name, values in self.fields.items()}
        self._reads += len(which)
        if self._reads >= _READS_BETWEEN_RELEASES:
            # Mapped pages count as this process's memory (RSS) until they are released.
            self._reads = 0
            for mapped in self._maps:
                mapped.madvise(mmap.MADV_DONTNEED)
        return Examples(fields, lengths).updated({"examples/index": which})
