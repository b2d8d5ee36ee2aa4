"""A replica's arrays as one buffer, since every copy to a device costs the host about the same."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.data.examples import stream_of

_VARYING_AXES = {"tokens": 2, "targets": 2, "examples": 1, "picks": 1}
_ALIGNMENT = 16  # words; TensorFlow takes a row without copying only at multiples of 64 bytes


class Field(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]  # within a micro-batch


@dataclass(frozen=True)
class Packed:
    """32-bit arrays end to end along the last axis of `words`.

    The words are unsigned, since TensorFlow keeps int32 tensors on the host.
    """

    fields: tuple[Field, ...]
    words: Any
    dimensions: Any = None  # those that the fields leave open, in order

    def row(self, index: Any) -> "Packed":
        return replace(self, words=self.words[index])

    def unpack(self) -> dict[str, tf.Tensor]:
        """In a program, where `words` is one micro-batch's vector."""
        open_dimensions = iter(() if self.dimensions is None else tf.unstack(self.dimensions))
        shapes = [
            [next(open_dimensions) if size is None else size for size in each.shape] for each in self.fields
        ]
        *pieces, _ = tf.split(self.words, [*map(math.prod, shapes), -1])
        return {
            field.name: tf.reshape(tf.bitcast(piece, field.dtype), shape)
            for field, piece, shape in zip(self.fields, pieces, shapes, strict=True)
        }


def pack(arrays: Mapping[str, np.ndarray], leading_axes: int, static: bool) -> Packed:
    """The arrays share their leading axes. Unless `static`, one graph serves every shape of a micro-batch."""
    fields = []
    dimensions: list[int] = []
    columns = []
    for name, array in arrays.items():
        leading, shape = array.shape[:leading_axes], array.shape[leading_axes:]
        varying = 0 if static else _VARYING_AXES.get(stream_of(name), 0)
        fields.append(Field(name, array.dtype, (None,) * varying + shape[varying:]))
        dimensions += shape[:varying]
        columns.append(array.reshape(*leading, -1).view(np.uint32))
    spare = -sum(column.shape[-1] for column in columns) % _ALIGNMENT
    words = np.concatenate([*columns, np.zeros((*leading, spare), np.uint32)], -1)
    return Packed(tuple(fields), words, None if static else np.array(dimensions, np.int32))
