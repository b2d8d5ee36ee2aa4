"""Presents a layer's experts as two matrices, however a checkpoint stores them, and writes them back so.

Some checkpoints have three matrices for each expert, and some have [experts, outputs, inputs] tensors. Here
`gate_up_proj.weight` and `down_proj.weight` hold all experts' rows, one expert below the other.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from trainer.errors import UserError
from trainer.hub.files.shards import PendingTensor
from trainer.hub.files.tensors import LazyTensor, Tensors

Parts = dict[str, dict[str, tuple[int, ...]]]  # for a weight, the shapes of its stored tensors, in row order

_STACKED = re.compile(r".*\.experts\.(gate_up|down)_proj")
_SEPARATE = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)\.weight")
_UP = ("up_proj", "w3")
_DOWN = ("down_proj", "w2")


@dataclass(frozen=True, kw_only=True)
class StackedTensor(LazyTensor):
    pieces: tuple[LazyTensor, ...]  # as the checkpoint stores them


def _join(parts: list[LazyTensor], shape: tuple[int, int]) -> np.ndarray:
    joined = np.empty(math.prod(shape), np.float32)
    start = 0
    for part in parts:
        size = math.prod(part.shape)
        joined[start : start + size] = part().reshape(-1)
        start += size
    return joined.reshape(shape)


def stack_experts(tensors: Tensors, where: str) -> tuple[Tensors, Parts]:
    found: dict[str, dict[tuple[int, bool], str]] = defaultdict(dict)
    for stored in tensors:
        name = stored.replace(".block_sparse_moe.", ".mlp.")  # as transformers renames Mixtral's
        if stored.startswith("mtp."):  # That head is only ever copied.
            continue
        if match := _SEPARATE.fullmatch(name):
            matrix = "down_proj" if match[3] in _DOWN else "gate_up_proj"
            found[f"{match[1]}.{matrix}.weight"][int(match[2]), match[3] in _UP] = stored
        elif _STACKED.fullmatch(name):
            found[f"{name}.weight"][0, False] = stored
        elif name != stored:
            found[name][0, False] = stored
    stacked = dict(tensors)
    parts: Parts = {}
    for name, by_place in found.items():
        pieces = {stored: stacked.pop(stored) for _, stored in sorted(by_place.items())}
        shapes = {piece.shape for piece in pieces.values()}
        if len(shapes) > 1 or len(shape := shapes.pop()) < 2 or max(by_place)[0] >= len(pieces):
            raise UserError(
                f"In {where}, the experts' tensors beside {next(iter(pieces))} do not fit together."
            )
        whole = (len(pieces) * math.prod(shape[:-1]), shape[-1])
        read = functools.partial(_join, list(pieces.values()), whole)
        stacked[name] = StackedTensor(whole, read, pieces=tuple(pieces.values()))
        parts[name] = dict.fromkeys(pieces, shape)
    return stacked, parts


def unstack_experts(
    tensors: dict[str, PendingTensor], parts: Parts, experts: int
) -> dict[str, PendingTensor]:
    """The inverse of `stack_experts`. Experts that came from no checkpoint get transformers' own layout."""

    @functools.lru_cache(2)  # A file's tensors are written in order of name, so a layer's two alternate.
    def read(name: str) -> np.ndarray:
        return np.concatenate([piece.reshape(-1) for piece in tensors[name].pieces()])

    def piece_of(name: str, index: int, count: int) -> Callable[[], Iterator[np.ndarray]]:
        return lambda: iter([read(name).reshape(count, -1)[index]])

    written = {}
    for name, tensor in tensors.items():
        if name in parts:
            for index, (stored, shape) in enumerate(parts[name].items()):
                written[stored] = PendingTensor(shape, piece_of(name, index, len(parts[name])))
        elif _STACKED.fullmatch(bare := name.removesuffix(".weight")) and bare != name:
            written[bare] = tensor._replace(shape=(experts, tensor.shape[0] // experts, tensor.shape[1]))
        else:
            written[name] = tensor
    return written


def lora_update(lora_a: np.ndarray, lora_b: np.ndarray, rank: int) -> np.ndarray:
    """B times A, for each expert if there are several, one below the other."""
    experts = len(lora_a) // rank
    up = np.ascontiguousarray(lora_b.reshape(len(lora_b), rank, experts).transpose(2, 0, 1))
    return (up @ lora_a.reshape(experts, rank, -1)).reshape(-1, lora_a.shape[1])
