"""What the training step and inference share in running on a strategy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data.examples import stream_of
from trainer.runtime import collectives
from trainer.runtime.devices import Runtime

_VARYING_AXES = {"tokens": 2, "targets": 2, "examples": 1, "picks": 1}


def signature(arrays: Mapping[str, Any], leading: int, static: bool) -> dict[str, tf.TensorSpec]:
    """Specs under which a function is traced once. XLA still compiles each shape that it meets."""
    specs = {}
    for name, array in arrays.items():
        varying = min(len(array.shape), leading + _VARYING_AXES.get(stream_of(name), 0))
        shape = array.shape if static else [None] * varying + list(array.shape[varying:])
        specs[name] = tf.TensorSpec(shape, tf.as_dtype(array.dtype))
    return specs


def dealt(runtime: Runtime, arrays: Mapping[str, tf.Tensor]) -> Any:
    """Gives each local replica its part of [replicas, ...] arrays, and all of them the `step/` scalars."""

    def part(context: tf.distribute.experimental.ValueContext) -> dict[str, tf.Tensor]:
        replica = context.replica_id_in_sync_group
        return {
            name: array if stream_of(name) == "step" else array[replica] for name, array in arrays.items()
        }

    return runtime.strategy.experimental_distribute_values_from_function(part)


def compiled(function: Callable[..., Any], runtime: Runtime, xla: bool) -> Any:
    """TPUStrategy compiles the whole replica function by itself."""
    return tf.function(function, jit_compile=xla and runtime.kind != "TPU", autograph=False)


class Program:
    """A function of named arrays, traced once for each signature and run where the devices' host is."""

    def __init__(self, function: Callable[..., Any], runtime: Runtime, leading: int, static: bool) -> None:
        self.function, self.runtime, self.leading, self.static = function, runtime, leading, static
        self.traced: dict[tuple[tf.TensorSpec, ...], Any] = {}

    def specs(self, arrays: Mapping[str, np.ndarray]) -> dict[str, tf.TensorSpec]:
        return signature(arrays, self.leading, self.static)

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> Any:
        with tf.device(self.runtime.host_device):
            specs = self.specs(arrays)
            if (key := tuple(specs.values())) not in self.traced:
                self.traced[key] = tf.function(self.function, autograph=False).get_concrete_function(specs)
            with tf.device(self.runtime.host_device or "/device:CPU:0"):
                tensors = {name: tf.constant(array) for name, array in arrays.items()}
            with collectives.waiting():
                return self.traced[key](tensors)
