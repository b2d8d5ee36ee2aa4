"""Reads a checkpoint's tensors one at a time, under PyTorch's names and in float32."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import safetensors

from trainer.errors import UserError
from trainer.hub.files.json_files import unreadable_error

_MAX_HEADER_BYTES = 16 * 2**20  # room for over 100,000 tensors
_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True)
class LazyTensor:
    """Its shape is known from a file's header. Calling it reads its values."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def __call__(self) -> np.ndarray:
        return self.read()


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    """A tensor of a safetensors file, which can also be read as bytes whatever its type."""

    read_bytes: Callable[[], np.ndarray]
    read_unchecked: Callable[[], np.ndarray]  # allows infinities, which a tower's bounds for clipping may be


Tensors = dict[str, LazyTensor]


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    return first.shape == second.shape and np.array_equal(first(), second())


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    # h5py raises RuntimeError and KeyError for a damaged file.
    except (OSError, ValueError, RuntimeError, KeyError, safetensors.SafetensorError) as error:
        raise unreadable_error(path, error) from error


def open_tensors(files: list[Path]) -> Tensors:
    tensors: Tensors = {}
    for path in files:
        with _reporting_damage(path):
            version = _version(path)
            found = _index_keras_file(path) if path.suffix == ".h5" else _index_safetensors(path, version)
        for name, tensor in found.items():
            modern_name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
            read = functools.partial(_read_finite, version, path, name, tensor)
            tensors[modern_name] = replace(tensor, read=read)
    return tensors


def holds_bfloat16(path: Path) -> bool:
    """Reads only the file's header."""
    if path.suffix != ".safetensors":
        return False
    with _reporting_damage(path), _open_safetensors(path) as file:
        return any(file.get_slice(name).get_dtype() == "BF16" for name in file.offset_keys())


def _version(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def _read_unchanged(
    version: tuple[int, int], path: Path, read_tensor: Callable[[], np.ndarray]
) -> np.ndarray:
    """Checks the file's version before and after reading, so that weights of two versions never mix."""
    values = None
    with _reporting_damage(path), contextlib.suppress(FileNotFoundError):
        if _version(path) == version:
            read = read_tensor()
            values = read if _version(path) == version else None
    if values is None:
        raise UserError(
            f"{path} was changed or removed while this job needed it. "
            "Run the same command again; to resume a run, put the file back first."
        )
    return values


def _read_finite(version: tuple[int, int], path: Path, name: str, tensor: LazyTensor) -> np.ndarray:
    values = _read_unchanged(version, path, tensor)
    if not np.isfinite(values).all():
        raise UserError(
            f"In {path}, {name} has values that are not finite (NaN or infinity). "
            "The file is damaged, or the training that wrote it diverged."
        )
    return values


def _open_safetensors(path: Path) -> safetensors.safe_open:
    if not path.is_file():
        raise FileNotFoundError("there is no such file")
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {header_bytes:,} bytes")
    return safetensors.safe_open(path, "np")


def _index_safetensors(path: Path, version: tuple[int, int]) -> Tensors:
    def read(name: str) -> np.ndarray:
        with _open_safetensors(path) as file:
            if (dtype := file.get_slice(name).get_dtype()) not in _FLOAT_TYPES:
                raise UserError(f"In {path}, {name} has the type {dtype}. Use the unquantised checkpoint.")
            values = file.get_tensor(name)
        # The file's mapped pages count as memory in use, so it is closed before the wider copy is made.
        return values.astype(np.float32, copy=False)

    def read_bytes(name: str) -> np.ndarray:
        with _open_safetensors(path) as file:
            return file.get_tensor(name).reshape(-1).view(np.uint8)

    def stored(name: str, shape: list[int]) -> StoredTensor:
        unchanged_bytes = functools.partial(
            _read_unchanged, version, path, functools.partial(read_bytes, name)
        )
        values = functools.partial(read, name)
        unchecked = functools.partial(_read_unchanged, version, path, values)
        return StoredTensor(tuple(shape), values, unchanged_bytes, unchecked)

    with _open_safetensors(path) as file:
        return {name: stored(name, file.get_slice(name).get_shape()) for name in file.offset_keys()}


def _torch_name(keras_name: str) -> str:
    """transformers 4 wrote `_._` for a list's index, and `scope___name` where PyTorch has only `name`."""
    parts = [part.rpartition("___")[2] for part in keras_name.split(":")[0].replace("_._", "/").split("/")]
    if len(parts) > 1 and parts[0].startswith("tf"):
        parts = parts[1:]
    if parts[:2] in (["encoder", "bert"], ["encoder", "roberta"]):  # an EncoderDecoderModel's
        del parts[1]
    if parts[-1] in ("kernel", "embeddings"):
        parts[-1] = "weight"
    # A shared table sits in a scope of its own name.
    return re.sub(r"^((?:model\.)?shared\.)\1", r"\1", ".".join(parts))


def _to_torch_layout(key: str, values: np.ndarray) -> np.ndarray:
    if re.search(r"/bias(:\d+)?$", key):
        return values.reshape(-1)  # GPT-2's are [1, n]
    return values.T if re.search(r"/kernel(:\d+)?$", key) else values


def _index_keras_file(path: Path) -> Tensors:
    def read(key: str) -> np.ndarray:
        with h5py.File(path, "r") as file:
            return _to_torch_layout(key, np.asarray(file[key], np.float32))

    tensors: Tensors = {}

    def visit(key: str, item: object) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        # A small HDF5 file can declare an array of any size, or one whose values lie in other files.
        if item.external or item.is_virtual or not item.size or item.nbytes > path.stat().st_size:
            raise ValueError(f"it does not hold the values of {key}")
        shape = _to_torch_layout(key, np.broadcast_to(False, item.shape)).shape
        # The first group is the Keras layer; the weight's own name follows.
        tensors[_torch_name(key.partition("/")[2] or key)] = LazyTensor(shape, functools.partial(read, key))

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return tensors
