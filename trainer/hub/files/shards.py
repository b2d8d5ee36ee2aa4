"""Writes weights as safetensors files, in shards with an index if they are large."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import more_itertools
import numpy as np

from trainer.hub.files.json_files import write_json
from trainer.storage.tensor_files import save_tensors

FILE_BYTES = 5 * 10**9


class PendingTensor(NamedTuple):
    """A tensor that is computed only when its file is written, so one shard is in memory at a time."""

    bytes: int
    make: Callable[[], np.ndarray]


def write_file(file: Path, tensors: Mapping[str, PendingTensor]) -> None:
    contiguous = {name: np.asarray(tensor.make(), order="C") for name, tensor in tensors.items()}
    save_tensors(contiguous, file, metadata={"format": "pt"})


def write_weights(folder: Path, tensors: Mapping[str, PendingTensor]) -> None:
    """Writes one file, or shards and an index. A shard holds up to FILE_BYTES, or one larger tensor."""
    groups = list(
        more_itertools.constrained_batches(
            tensors, FILE_BYTES, get_len=lambda name: tensors[name].bytes, strict=False
        )
    )
    if len(groups) == 1:
        write_file(folder / "model.safetensors", tensors)
        return
    file_of: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        write_file(folder / file, {name: tensors[name] for name in names})
        file_of |= dict.fromkeys(names, file)
    total = sum(tensor.bytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": file_of}
    write_json(folder / "model.safetensors.index.json", index)
