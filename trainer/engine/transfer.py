"""Copies each replica's packed arrays to its device."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.engine.packed import Field, Packed
from trainer.runtime.devices import Runtime


class Inputs(NamedTuple):
    """The packed arrays of this process's replicas."""

    fields: tuple[Field, ...]
    shape: tuple[int | None, ...]  # of a replica's words, with None where one graph serves any size
    words: list[Any]  # as `Transfer.copy` gives them
    dimensions: np.ndarray | None


class Transfer:
    """A copy to a GPU waits for the steps in flight, so it is for the input thread.

    One function makes all the copies. Unlike tf.constant, it lets go of Python's lock while it waits.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        if runtime.kind != "TPU":
            # tf.function would pass every result through the first device.
            self._to_devices = tf.compat.v1.wrap_function(self._scatter, [tf.TensorSpec(None, tf.uint32)])

    def _scatter(self, words: tf.Tensor) -> list[tf.Tensor]:
        devices = self.runtime.local_devices
        with tf.device("/device:CPU:0"):
            rows = tf.unstack(words, len(devices))
        copies = []
        for row, device in zip(rows, devices, strict=True):
            with tf.device(device):
                copies.append(tf.identity(row))
        return copies

    def copy(self, words: np.ndarray) -> list[Any]:
        """From [replicas, ...] words, a tensor on each local device. A TPU's program takes the one array."""
        if self.runtime.kind == "TPU":
            return [words]
        local = self.runtime.local_replicas
        with tf.device("/device:CPU:0"):
            on_host = tf.constant(words[local.start : local.stop])
        return self._to_devices._inference_function.call_flat(on_host)  # which spares checking the argument

    def send(self, packed: Packed, shape: tuple[int | None, ...]) -> Inputs:
        return Inputs(packed.fields, shape, self.copy(packed.words), packed.dimensions)
