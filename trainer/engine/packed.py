"""Packs a replica's arrays into one buffer and copies it to the device, as each copy has a fixed cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.data.batching.packing import ROW_STREAMS
from trainer.data.examples import stream_of
from trainer.layers.attention.blockwise import is_long
from trainer.models.batch import LONG_ROWS
from trainer.runtime.devices import Runtime

_VARYING_AXES = {"tokens": 2, "targets": 2, "examples": 1, "picks": 1}
_ALIGNMENT = 16  # in uint32 values. TensorFlow slices without copying only at multiples of 64 bytes.


class Field(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]  # within a micro-batch


@dataclass(frozen=True)
class Packed:
    """32-bit arrays end to end along the last axis of `buffer`.

    The buffer is uint32, since TensorFlow keeps int32 tensors on the host.
    """

    fields: tuple[Field, ...]
    buffer: Any
    dimensions: Any = None  # the sizes that are None in the fields' shapes, in order

    def row(self, index: Any) -> "Packed":
        return replace(self, buffer=self.buffer[index])

    def unpack(self) -> dict[str, tf.Tensor]:
        """Call it while tracing, when `buffer` is one micro-batch's vector."""
        open_dimensions = iter(() if self.dimensions is None else tf.unstack(self.dimensions))
        shapes = [
            [next(open_dimensions) if size is None else size for size in each.shape] for each in self.fields
        ]
        *pieces, _ = tf.split(self.buffer, [*map(math.prod, shapes), -1])
        return {
            field.name: tf.reshape(tf.bitcast(piece, field.dtype), shape)
            for field, piece, shape in zip(self.fields, pieces, shapes, strict=True)
        }


def pack(arrays: Mapping[str, np.ndarray], leading_axes: int, static: bool) -> Packed:
    """The arrays share their leading axes. Unless `static`, one graph serves many shapes of a micro-batch.

    Long rows then get one more field, and so a graph of their own, in which attention works in blocks.
    """
    lengths = [arrays[name].shape[leading_axes + 1] for name in arrays if stream_of(name) in ROW_STREAMS]
    if not static and any(map(is_long, lengths)):
        arrays = {**arrays, LONG_ROWS: np.ones(arrays["tokens/ids"].shape[:leading_axes], np.int32)}
    fields = []
    dimensions: list[int] = []
    columns = []
    for name, array in arrays.items():
        leading, shape = array.shape[:leading_axes], array.shape[leading_axes:]
        varying = 0 if static else _VARYING_AXES.get(stream_of(name), 0)
        fields.append(Field(name, array.dtype, (None,) * varying + shape[varying:]))
        dimensions += shape[:varying]
        columns.append(array.reshape(*leading, -1).view(np.uint32))
    padding = -sum(column.shape[-1] for column in columns) % _ALIGNMENT
    buffer = np.concatenate([*columns, np.zeros((*leading, padding), np.uint32)], -1)
    return Packed(tuple(fields), buffer, None if static else np.array(dimensions, np.int32))


class Inputs(NamedTuple):
    """The packed arrays of this process's replicas."""

    fields: tuple[Field, ...]
    shape: tuple[int | None, ...]  # of a replica's buffer, with None where one graph serves any size
    buffers: list[Any]  # as `Transfer.copy` gives them
    dimensions: np.ndarray | None


class Transfer:
    """A copy to a GPU waits for the steps in flight, so the input thread makes it.

    One function makes all the copies. Unlike tf.constant, it releases the GIL while it waits.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        if runtime.kind != "TPU":
            # tf.function would pass every result through the first device.
            self._to_devices = tf.compat.v1.wrap_function(self._scatter, [tf.TensorSpec(None, tf.uint32)])

    def _scatter(self, buffer: tf.Tensor) -> list[tf.Tensor]:
        devices = self.runtime.local_devices
        with tf.device("/device:CPU:0"):
            rows = tf.unstack(buffer, len(devices))
        copies = []
        for row, device in zip(rows, devices, strict=True):
            with tf.device(device):
                copies.append(tf.identity(row))
        return copies

    def copy(self, buffer: np.ndarray) -> list[Any]:
        """Copies each local row of [replicas, ...] to its device. A TPU's program takes the whole array."""
        if self.runtime.kind == "TPU":
            return [buffer]
        local = self.runtime.local_replicas
        with tf.device("/device:CPU:0"):
            if self.runtime.kind == "CPU" and len(local) == 1:  # The host is the device.
                return [tf.constant(buffer[local.start])]
            on_host = tf.constant(buffer[local.start : local.stop])
        return self._to_devices._inference_function.call_flat(on_host)  # This skips the argument checks.

    def send(self, packed: Packed, shape: tuple[int | None, ...]) -> Inputs:
        return Inputs(packed.fields, shape, self.copy(packed.buffer), packed.dimensions)
