"""Sharded weights laid end to end, so that a block's travel in a collective or two."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.layers.parameters import Parameter
from trainer.models.transformer import TEACHER_PREFIX

_BLOCK = re.compile(r"\w+\.blocks\.\d+\.")
# Parts stay aligned for vector units, and for a TPU's tiles.
_PART_MULTIPLE = 128


@dataclass(frozen=True, eq=False)
class Bundle:
    """Weights of one kind in one vector, which zeros pad to a whole part for each replica."""

    parameters: tuple[Parameter, ...]
    block: str | None  # the path of the block that they belong to
    replicas: int

    @property
    def name(self) -> str:
        return self.parameters[0].path

    @property
    def trains(self) -> bool:
        return self.parameters[0].trains

    @property
    def holds_matrices(self) -> bool:
        return len(self.parameters[0].shape) > 1

    @property
    def stored_as(self) -> tf.DType:
        return self.parameters[0].variable.dtype

    @property
    def sent_as(self) -> tf.DType:
        return sent_as(self.parameters[0])

    @property
    def part_size(self) -> int:
        return -(-sum(self._sizes) // (self.replicas * _PART_MULTIPLE)) * _PART_MULTIPLE

    @property
    def size(self) -> int:
        return self.part_size * self.replicas

    @property
    def _sizes(self) -> list[int]:
        return [parameter.size for parameter in self.parameters]

    @property
    def _padding(self) -> int:
        return self.size - sum(self._sizes)

    def split(self, whole: tf.Tensor) -> list[tf.Tensor]:
        pieces = tf.split(whole, [*self._sizes, self._padding])
        return [tf.reshape(piece, each.shape) for piece, each in zip(pieces, self.parameters, strict=False)]

    def join(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        padding = [tf.zeros([self._padding])] if self._padding else []
        return tf.concat([*(tf.reshape(tensor, [-1]) for tensor in tensors), *padding], 0)

    def split_on_host(self, whole: np.ndarray) -> dict[str, np.ndarray]:
        pieces = np.split(whole, np.cumsum(self._sizes))
        return {
            each.path: piece.reshape(each.shape) for piece, each in zip(pieces, self.parameters, strict=False)
        }

    def join_on_host(self, value_of: Callable[[Parameter], np.ndarray]) -> np.ndarray:
        whole = np.zeros(self.size, self.stored_as.as_numpy_dtype)
        for parameter, room in zip(self.parameters, self.split_on_host(whole).values(), strict=True):
            room[...] = value_of(parameter)
        return whole


def sent_as(parameter: Parameter) -> tf.DType:
    """A weight that is only ever rounded to half precision can be rounded before it is sent."""
    return min(parameter.variable.dtype, tf.as_dtype(parameter.used_as), key=lambda dtype: dtype.size)


def bundles_of(parameters: Iterable[Parameter], replicas: int) -> list[Bundle]:
    """Outside the blocks each matrix goes alone, since a table of words is as large as several blocks."""
    kinds: dict[tuple[Any, ...], list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        found = _BLOCK.match(parameter.path)
        block = found[0] if found else None
        is_matrix = len(parameter.shape) > 1
        alone = parameter.path if is_matrix and not block else None
        owner = parameter.path.startswith(TEACHER_PREFIX)
        types = (parameter.variable.dtype, sent_as(parameter))
        kinds[block, alone, owner, is_matrix, parameter.trains, types].append(parameter)
    return [Bundle(tuple(members), kind[0], replicas) for kind, members in kinds.items()]
