"""Allocates the variables behind a model's flat parameters, and moves full tensors to and from the host."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from trainer.layers.parameters import Parameter
from trainer.models.transformer import Transformer
from trainer.parallel.collectives import collectives_for, per_replica_variable
from trainer.parallel.flat_params import FlatParameter, flatten_parameters
from trainer.runtime import out_of_memory
from trainer.runtime.devices import Runtime
from trainer.runtime.host_collectives import without_broadcast


def snapshot(variable: tf.Variable) -> np.ndarray:
    """A variable's value. On a CPU it shares the buffer, which TensorFlow copies before its next write."""
    with tf.device("/device:CPU:0"):
        value = tf.identity(tf.convert_to_tensor(variable))
    is_shareable = value.shape.rank and value.dtype == tf.float32
    return np.asarray(memoryview(value) if is_shareable else value.numpy())


class ParameterStore:
    """When loading and saving, sharded weights are joined only on the host, one buffer at a time."""

    def __init__(self, model: Transformer, runtime: Runtime, sharding: str, keep_shapes: bool) -> None:
        self.runtime = runtime
        self.collectives = collectives_for(runtime)
        self.flats = flatten_parameters(model.held, sharding, runtime.replicas, keep_shapes)
        self.variables: dict[FlatParameter, tf.Variable] = {}
        self._allocated: list[tf.Variable] = []
        ranks = runtime.hosts.all_gather_array(np.array(self.collectives.ranks, np.int64))
        self._by_rank = np.argsort(ranks.ravel())  # for each rank, a replica in the workers' order

    def allocate(self) -> None:
        """This is separate from the constructor, so that `free` can be called if memory runs out midway."""
        for flat in self.flats:
            own = flat.parameters[0].variable
            self.variables[flat] = self.zeros(flat, flat.shard_shape, flat.dtype) if own is None else own
            for index, parameter in enumerate(flat.parameters):
                parameter.read = None if flat.is_sharded else functools.partial(self._read_one, flat, index)

    def zeros(self, flat: FlatParameter, shape: tuple[int, ...], dtype: tf.DType = tf.float32) -> tf.Variable:
        """A new variable that is sharded or replicated as `flat` is."""
        initial = functools.partial(tf.zeros, shape, dtype)
        with self.runtime.strategy.scope(), without_broadcast():
            variable = (
                per_replica_variable(initial) if flat.is_sharded else tf.Variable(initial, trainable=False)
            )
        self._allocated.append(variable)
        return variable

    def free(self) -> None:
        """Gives the devices back the memory of every variable that was made here."""
        while self._allocated:
            for copy in self.copies_of(self._allocated.pop()):
                out_of_memory.free(copy)

    def _read_one(self, flat: FlatParameter, index: int) -> tf.Tensor:
        return flat.split(tf.convert_to_tensor(self.variables[flat]))[index]

    def copies_of(self, variable: tf.Variable) -> tuple[tf.Variable, ...]:
        """Returns the variable's copy on each of this process's replicas."""
        return self.runtime.strategy.experimental_local_results(variable)

    def local_shards(self, flat: FlatParameter, variable: tf.Variable) -> dict[int, tf.Variable]:
        """This process's shards of the variable, by rank. One that is not sharded is a single shard."""
        copies = self.copies_of(variable)
        return dict(zip(self.collectives.ranks, copies, strict=True)) if flat.is_sharded else {0: copies[0]}

    def write(
        self, flat: FlatParameter, variable: tf.Variable, value_of: Callable[[Parameter], np.ndarray]
    ) -> None:
        """Fills `variable`, which holds the flat parameter's weights or one of their optimizer moments."""
        buffer = flat.join_on_host(value_of)
        if not flat.is_sharded:
            variable.assign(buffer)
            return
        shards = buffer.reshape(flat.shards, -1)
        for rank, copy in zip(self.collectives.ranks, self.copies_of(variable), strict=True):
            with tf.device(copy.device):
                copy.assign(shards[rank].copy())  # a CPU would adopt the view, and keep every shard alive

    def read(self, flat: FlatParameter, variable: tf.Variable) -> dict[str, np.ndarray]:
        """Returns full tensors by path on the chief, and nothing elsewhere. Every worker must call it."""
        copies = self.copies_of(variable)
        if not flat.is_sharded:
            return flat.split_on_host(snapshot(copies[0])) if self.runtime.is_chief else {}
        local = np.stack([snapshot(copy) for copy in copies])
        shards = self.runtime.hosts.all_gather_array(local).reshape(flat.shards, -1)
        return flat.split_on_host(shards[self._by_rank].ravel()) if self.runtime.is_chief else {}
