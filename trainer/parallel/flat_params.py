"""Flat parameters, as in PyTorch's FSDP: the weights are concatenated into a few buffers.

The host pays for every variable and collective of a step, whatever its size. With a variable for each
weight and moment, that takes longer than a GPU needs for the step itself.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import more_itertools
import numpy as np
import tensorflow as tf

from trainer.layers.parameters import Parameter
from trainer.models.transformer import TEACHER_PREFIX

# A buffer's gradient exists twice while it is concatenated, so buffers are limited to 128 MiB.
MOST_VALUES = 2**25
# A matmul must copy its matrix out of a shared buffer, so a matrix gets its own unless a cast copies it
# anyway. Smaller matrices in blocks still share one, since many variables would cost more than the copies.
LARGE_MATRIX = 2**18

_BLOCK = re.compile(r"\w+\.blocks\.\d+\.")
_WEIGHT_ALIGNMENT = 32  # values; TensorFlow cuts a buffer without copying only at multiples of 64 bytes
_SHARD_ALIGNMENT = 128  # values, for vector units and a TPU's tiles


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class FlatParameter:
    """Weights of one kind in one zero-padded vector. A single unsharded weight keeps its shape instead."""

    def __init__(self, parameters: tuple[Parameter, ...], shards: int, block: str | None) -> None:
        self.parameters = parameters
        self.shards = shards
        self.block = block  # under FSDP, the path of the block for which it is gathered
        first = parameters[0]
        self.name = first.path
        self.trains = first.trains
        self.holds_matrices = len(first.shape) > 1
        self.dtype = first.dtype
        self.gathered_as = _narrowest_type(first)
        self.is_sharded = shards > 1
        self.keeps_shape = len(parameters) == 1 and not self.is_sharded

        padded = [_round_up(parameter.size, _WEIGHT_ALIGNMENT) for parameter in parameters]
        self.offsets: list[int] = np.cumsum([0, *padded[:-1]]).tolist()
        self.size = first.size if self.keeps_shape else _round_up(sum(padded), shards * _SHARD_ALIGNMENT)
        self.shape = first.shape if self.keeps_shape else (self.size,)
        self.shard_size = self.size // shards
        self.shard_shape = (self.shard_size,) if self.is_sharded else self.shape

        # The size of each run of values in order, and whether it is a weight or padding.
        self._segments: list[tuple[int, bool]] = []
        ends = [*self.offsets[1:], self.size]
        for parameter, start, end in zip(parameters, self.offsets, ends, strict=True):
            self._segments.append((parameter.size, True))
            if padding := end - start - parameter.size:
                self._segments.append((padding, False))

    def split(self, buffer: tf.Tensor) -> list[tf.Tensor]:
        """Returns each weight's values, still flat, so that the reshape is traced once for all blocks."""
        if self.keeps_shape:
            return [buffer]
        pieces = tf.split(buffer, [size for size, _ in self._segments])
        return [piece for piece, (_, is_weight) in zip(pieces, self._segments, strict=True) if is_weight]

    def join(self, pieces: Sequence[tf.Tensor]) -> tf.Tensor:
        """The inverse of `split`, for float32 gradients."""
        if self.keeps_shape:
            return pieces[0]
        remaining = iter(pieces)
        return tf.concat(
            [next(remaining) if is_weight else tf.zeros([size]) for size, is_weight in self._segments], 0
        )

    def split_on_host(self, buffer: np.ndarray) -> dict[str, np.ndarray]:
        """Views of `buffer`, by path."""
        if self.keeps_shape:
            return {self.name: buffer}
        return {
            parameter.path: buffer[start : start + parameter.size].reshape(parameter.shape)
            for parameter, start in zip(self.parameters, self.offsets, strict=True)
        }

    def join_on_host(self, value_of: Callable[[Parameter], np.ndarray]) -> np.ndarray:
        if self.keeps_shape:
            return np.asarray(value_of(self.parameters[0]), self.dtype.as_numpy_dtype)
        buffer = np.zeros(self.size, self.dtype.as_numpy_dtype)
        for parameter, view in zip(self.parameters, self.split_on_host(buffer).values(), strict=True):
            view[...] = value_of(parameter)
        return buffer


def _narrowest_type(parameter: Parameter) -> tf.DType:
    """A weight that is only ever rounded to half precision can be rounded before it is sent."""
    return min(parameter.dtype, parameter.used_as, key=lambda dtype: dtype.size)


def _is_sharded(parameter: Parameter, sharding: str) -> bool:
    if parameter.variable is not None:
        return False  # a user's layer reads its own variable
    return sharding == "full" or (sharding == "optimizer" and parameter.trains)


def flatten_parameters(
    parameters: Iterable[Parameter], sharding: str = "none", replicas: int = 1, keep_shapes: bool = False
) -> list[FlatParameter]:
    """Matrices and vectors never share a buffer, so weight decay needs no mask.

    With `keep_shapes`, each weight that is not sharded has a buffer to itself.
    """
    kinds: dict[tuple[Any, ...], list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        is_sharded = _is_sharded(parameter, sharding)
        in_block = _BLOCK.match(parameter.path)
        block = in_block[0] if in_block and is_sharded and sharding == "full" else None
        is_matrix = len(parameter.shape) > 1
        is_packed = parameter.dtype == tf.uint8  # the bytes of a 4-bit matrix
        is_read_in_place = (is_matrix or is_packed) and parameter.dtype == parameter.used_as and not block
        is_alone = (
            (is_read_in_place and (parameter.size >= LARGE_MATRIX or not (in_block or is_sharded)))
            or (keep_shapes and not is_sharded)
            or parameter.variable is not None
        )
        owner = parameter.path if is_alone else parameter.path.startswith(TEACHER_PREFIX)
        types = (parameter.dtype, _narrowest_type(parameter))
        shards = replicas if is_sharded else 1
        kinds[shards, block, owner, is_matrix, parameter.trains, types].append(parameter)
    return [
        FlatParameter(tuple(members), shards, block)
        for (shards, block, *_), kind in kinds.items()
        for members in more_itertools.constrained_batches(
            kind, MOST_VALUES, get_len=lambda parameter: parameter.size, strict=False
        )
    ]
