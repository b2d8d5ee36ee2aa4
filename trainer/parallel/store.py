"""Allocates the variables behind a model's flat parameters, and moves full tensors to and from the host."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from trainer.layers.parameters import Parameter
from trainer.models.transformer import Transformer
from trainer.parallel.collectives import collectives_for, per_replica_variable
from trainer.parallel.flat_params import FlatParameter, flatten_parameters
from trainer.parallel.spans import Span, spans_in_shard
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
    """Values move between the host and the devices one buffer, or one shard, at a time."""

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
        if not flat.is_sharded:
            return {0: copies[0]}
        by_rank = dict(zip(self.collectives.ranks, copies, strict=True))
        return {rank: by_rank[rank] for rank in sorted(by_rank)}

    def write(
        self, flat: FlatParameter, variable: tf.Variable, value_of: Callable[[Parameter], np.ndarray]
    ) -> None:
        """Fills `variable`, which holds the flat parameter's weights or one of their optimizer moments.

        `value_of` is asked only for the weights of which this process holds a part.
        """
        if not flat.is_sharded:
            variable.assign(flat.join_on_host(value_of))
            return

        latest: dict[Parameter, np.ndarray] = {}  # A weight may lie in several of this process's shards.

        def values_of(span: Span) -> np.ndarray:
            if span.parameter not in latest:
                latest.clear()
                latest[span.parameter] = value_of(span.parameter).reshape(span.parameter.size)
            return latest[span.parameter][span.in_weight]

        self.write_spans(flat, variable, values_of)

    def write_spans(
        self, flat: FlatParameter, variable: tf.Variable, values_of: Callable[[Span], np.ndarray]
    ) -> None:
        """Fills this process's shards of a variable that does not keep its weight's shape."""
        for rank, copy in self.local_shards(flat, variable).items():
            shard = np.zeros(flat.shard_size, flat.dtype.as_numpy_dtype)
            for span in spans_in_shard(flat, rank):
                shard[span.in_shard] = values_of(span)
            if flat.is_sharded:
                with tf.device(copy.device):
                    copy.assign(shard)
            else:
                variable.assign(shard)

    def read_local_spans(self, flat: FlatParameter, variable: tf.Variable) -> list[tuple[Span, np.ndarray]]:
        """This process's part of each weight of a sharded variable, with no collective."""
        shards = self.local_shards(flat, variable)
        first = min(shards)
        assert max(shards) - first == len(shards) - 1  # TensorFlow ranks the devices host by host.
        copies = [snapshot(copy) for copy in shards.values()]
        values = copies[0] if len(copies) == 1 else np.concatenate(copies)
        return [(span, values[span.in_shard]) for span in spans_in_shard(flat, first, len(shards))]

    def read(self, flat: FlatParameter, variable: tf.Variable) -> dict[str, np.ndarray]:
        """Returns full tensors by path on the chief, and nothing elsewhere. Every worker must call it."""
        copies = self.copies_of(variable)
        if not flat.is_sharded:
            return flat.split_on_host(snapshot(copies[0])) if self.runtime.is_chief else {}
        local = np.stack([snapshot(copy) for copy in copies])
        shards = self.runtime.hosts.all_gather_array(local).reshape(flat.shards, -1)
        return flat.split_on_host(shards[self._by_rank].ravel()) if self.runtime.is_chief else {}
