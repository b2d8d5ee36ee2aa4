"""Writes weights as safetensors files, in shards with an index if they are large.

safetensors' own writer takes all of a file's tensors at once. This one gives the same bytes, and holds
one tensor at a time.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import more_itertools
import numpy as np

from trainer.errors import UserError
from trainer.hub.files.json_files import write_json

FILE_BYTES = 2 * 10**9
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_HEADER_NAMES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_CHUNK_VALUES = 2**22


class PendingTensor(NamedTuple):
    """A tensor that is computed only as it is written. `pieces` gives runs of its rows, in order."""

    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[np.ndarray]]

    @classmethod
    def of(cls, value: np.ndarray) -> "PendingTensor":
        return cls(value.shape, lambda: [value])

    def nbytes(self, dtype: str) -> int:
        return math.prod(self.shape) * np.dtype(dtype).itemsize


def _header(tensors: Mapping[str, PendingTensor], dtype: str) -> bytes:
    entries: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.nbytes(dtype)
        entries[name] = {"dtype": _HEADER_NAMES[dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    padded = text.ljust(len(text) + -len(text) % 8)  # The values start at a multiple of 8 bytes.
    return len(padded).to_bytes(8, "little") + padded


def _rounded_chunks(name: str, tensor: PendingTensor, dtype: str) -> Iterator[bytes]:
    """Converts a few values at a time, since a rounded or transposed copy of a table would be large."""
    for piece in tensor.pieces():
        chunks = np.nditer(
            piece, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_CHUNK_VALUES
        )
        for chunk in map(np.asarray, chunks):
            with np.errstate(over="ignore"):
                rounded = chunk.astype(dtype, copy=False)
            overflows = np.isinf(rounded) & np.isfinite(chunk)
            if overflows.any():
                raise _overflow_error(name, float(chunk[overflows][0]), dtype)
            yield rounded.tobytes()


def _overflow_error(name: str, value: float, dtype: str) -> UserError:
    wider = '"bfloat16" or "float32"' if dtype == "float16" else '"float32"'
    return UserError(
        f"The model was not exported: {name} has the value {value:g}, and {dtype} ends at "
        f"{float(ml_dtypes.finfo(dtype).max):g}. Set Export.dtype to {wider}, and run the same command "
        "again. That exports the run's checkpoint, with no more training."
    )


def write_file(file: Path, tensors: Mapping[str, PendingTensor], dtype: str) -> None:
    by_name = {name: tensors[name] for name in sorted(tensors)}
    with file.open("wb") as stream:
        stream.write(_header(by_name, dtype))
        for name, tensor in by_name.items():
            written = sum(map(stream.write, _rounded_chunks(name, tensor, dtype)))
            assert written == tensor.nbytes(dtype), f"{name} does not have the shape {tensor.shape}"


def write_weights(
    folder: Path, tensors: Mapping[str, PendingTensor], dtype: str, on_shard: Callable[[str], None]
) -> None:
    """Writes one file, or shards and an index. A shard holds up to FILE_BYTES, or one larger tensor.

    `on_shard` gets the name of each shard as soon as it is complete, and may take the file away.
    """
    sizes = {name: tensor.nbytes(dtype) for name, tensor in tensors.items()}
    groups = list(
        more_itertools.constrained_batches(sizes, FILE_BYTES, get_len=sizes.__getitem__, strict=False)
    )
    if len(groups) == 1:
        write_file(folder / SINGLE_FILE, tensors, dtype)
        return
    file_of: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        write_file(folder / file, {name: tensors[name] for name in names}, dtype)
        on_shard(file)
        file_of |= dict.fromkeys(names, file)
    write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of})
