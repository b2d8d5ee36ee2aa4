"""Reads a checkpoint's tensors one at a time, under PyTorch's names and in float32."""

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path

import h5py
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import safetensors

from trainer.errors import UserError

Tensors = dict[str, Callable[[], np.ndarray]]


def open_tensors(files: list[Path]) -> Tensors:
    tensors: Tensors = {}
    for path in files:
        try:
            version = _version(path)
            found = _keras_tensors(path) if path.suffix == ".h5" else _safetensors(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read {path}: {error}. Download or copy the model again.") from error
        for name, read in found.items():
            modern_name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
            tensors[modern_name] = functools.partial(_from_version, version, path, read)
    return tensors


def holds_bfloat16(path: Path) -> bool:
    """Reads only the file's header."""
    if path.suffix != ".safetensors":
        return False
    try:
        with safetensors.safe_open(path, "np") as file:
            return any(file.get_slice(name).get_dtype() == "BF16" for name in file.offset_keys())
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or copy the model again.") from error


def _version(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def _from_version(version: tuple[int, int], path: Path, read: Callable[[], np.ndarray]) -> np.ndarray:
    """A model is too large to copy, so an edit of its file ends the job before two versions mix."""
    with contextlib.suppress(FileNotFoundError):
        if _version(path) == version:
            values = read()
            if _version(path) == version:
                return values
    raise UserError(
        f"{path} was changed or removed while this job needed it. "
        "Run the same command again; to resume a run, put the file back first."
    )


def _safetensors(path: Path) -> Tensors:
    def read(name: str) -> np.ndarray:
        with safetensors.safe_open(path, "np") as file:
            return file.get_tensor(name).astype(np.float32, copy=False)

    with safetensors.safe_open(path, "np") as file:
        return {name: functools.partial(read, name) for name in file.offset_keys()}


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


def _keras_tensors(path: Path) -> Tensors:
    def read(key: str) -> np.ndarray:
        with h5py.File(path, "r") as file:
            values = np.asarray(file[key], np.float32)
        if re.search(r"/bias(:\d+)?$", key):
            return values.reshape(-1)  # GPT-2's are [1, n]
        return values.T if re.search(r"/kernel(:\d+)?$", key) else values

    tensors: Tensors = {}

    def visit(key: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            # The first group is the Keras layer; the weight's own name follows.
            tensors[_torch_name(key.partition("/")[2] or key)] = functools.partial(read, key)

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return tensors
