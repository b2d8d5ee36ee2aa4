"""A step's collectives. Unlike a strategy's own, they have static shapes and run in nested functions."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from trainer.layers.recomputation import optimization_barrier
from trainer.runtime.devices import Runtime
from trainer.runtime.host_collectives import waiting

# Above the keys of runtime/host_collectives.py.
# A process remembers each group's devices, so each set has its own.
_FIRST_GROUP = 2_000_000
_FIRST_INSTANCE = 3_000_000
# All workers trace the same collectives in the same order, so they number them alike.
_instances: dict[tuple[Any, ...], int] = {}


def per_replica_variable(value: tf.Tensor | Callable[[], tf.Tensor]) -> tf.Variable:
    """Inside a strategy's scope: a variable whose copies may differ."""
    return tf.Variable(value, trainable=False, synchronization=tf.VariableSynchronization.ON_READ)


class Collectives:
    """Used inside a replica. These methods are those of a replica that is alone."""

    replicas = 1
    ranks = [0]  # of this process's replicas
    is_detached = False

    def all_reduce(self, values: tf.Tensor) -> tf.Tensor:
        return values

    def reduce_scatter(self, whole: tf.Tensor) -> tf.Tensor:
        """This replica's shard of the sum of a vector."""
        return whole

    def all_gather(self, shard: tf.Tensor, after: tf.Tensor | None = None) -> tf.Tensor:
        """All shards in order. Without `after`, they are fetched at once, however late they are needed."""
        return shard

    @contextlib.contextmanager
    def detached(self) -> Iterator[None]:
        """What is traced within has no collectives, so one replica can run it alone. Every sum is NaN."""
        self.is_detached = True
        try:
            yield
        finally:
            self.is_detached = False


class _CpuOrGpuCollectives(Collectives):
    def __init__(self, runtime: Runtime) -> None:
        self.replicas = runtime.replicas
        self.on_gpus = runtime.kind == "GPU"
        self.timeout = runtime.communication.timeout_seconds
        self.group = _FIRST_GROUP + 2 * runtime.replicas + self.on_gpus
        with runtime.strategy.scope():
            # Each collective also takes this variable as a token, which keeps a replica's in order.
            self.rank = per_replica_variable(tf.zeros([], tf.int64))
        self.ranks = self._find_ranks(runtime.strategy)
        for rank, copy in zip(
            self.ranks, runtime.strategy.experimental_local_results(self.rank), strict=True
        ):
            copy.assign(rank)

    def _find_ranks(self, strategy: tf.distribute.Strategy) -> list[int]:
        """A group orders its members by device name, which need not be the order of the replicas.

        This also forms the group, in a collective that cannot run out of memory. If a replica failed before
        its first collective, the group would stay cancelled for the life of the process.
        """

        def gather_replicas() -> tuple[tf.Tensor, tf.Tensor]:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            own = tf.constant([tf.get_static_value(replica)], tf.float32)
            return own, self.all_gather(own)

        with waiting():
            found = tf.function(lambda: strategy.run(gather_replicas), autograph=False)()
            pairs = strategy.experimental_local_results(found)
            return [in_order.numpy().tolist().index(own.numpy().item()) for own, in_order in pairs]

    def _run(self, collective: Any, values: tf.Tensor, shape: list[int], **settings: str) -> tf.Tensor:
        if self.is_detached:
            with tf.control_dependencies([values]):  # or else what computes them would be pruned
                return tf.fill(shape, tf.constant(math.nan, values.dtype))
        kind = (self.group, collective.__name__, tuple(values.shape), values.dtype.name)
        result = collective(
            input=values,
            group_size=self.replicas,
            group_key=self.group,
            instance_key=_instances.setdefault(kind, _FIRST_INSTANCE + len(_instances)),
            ordering_token=[self.rank.handle],
            communication_hint="nccl" if self.on_gpus else "ring",
            timeout_seconds=self.timeout,
            **settings,
        )
        result.set_shape(shape)
        return result

    def all_reduce(self, values: tf.Tensor) -> tf.Tensor:
        return self._run(tf.raw_ops.CollectiveReduceV2, values, values.shape, merge_op="Add", final_op="Id")

    def reduce_scatter(self, whole: tf.Tensor) -> tf.Tensor:
        if self.on_gpus:
            shape = [whole.shape[0] // self.replicas]
            return self._run(
                tf.raw_ops.CollectiveReduceScatterV2, whole, shape, merge_op="Add", final_op="Id"
            )
        # Only NCCL has a reduce-scatter. A gather copies the shard, where a slice would keep all alive.
        shards = tf.reshape(self.all_reduce(whole), [self.replicas, -1])
        return tf.gather(shards, tf.convert_to_tensor(self.rank))

    def all_gather(self, shard: tf.Tensor, after: tf.Tensor | None = None) -> tf.Tensor:
        sent = (
            tf.bitcast(shard, tf.float16) if shard.dtype == tf.bfloat16 else shard
        )  # the op has no bfloat16
        with tf.control_dependencies([] if after is None else [after]):
            received = self._run(tf.raw_ops.CollectiveGatherV2, sent, [self.replicas * shard.shape[0]])
        return tf.bitcast(received, tf.bfloat16) if shard.dtype == tf.bfloat16 else received


class _TpuCollectives(Collectives):
    def __init__(self, runtime: Runtime) -> None:
        self.replicas = runtime.replicas
        self.ranks = list(range(runtime.replicas))
        with runtime.strategy.scope():
            self.rank = per_replica_variable(tf.zeros([], tf.int32))
        for rank, copy in enumerate(runtime.strategy.experimental_local_results(self.rank)):
            copy.assign(rank)

    def all_reduce(self, values: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.CrossReplicaSum(input=values, group_assignment=[self.ranks])

    def reduce_scatter(self, whole: tf.Tensor) -> tf.Tensor:
        shard = gen_xla_ops.xla_reduce_scatter(whole, [self.ranks], scatter_dimension=0, reduce_op="Add")
        return tf.ensure_shape(shard, [whole.shape[0] // self.replicas])

    def all_gather(self, shard: tf.Tensor, after: tf.Tensor | None = None) -> tf.Tensor:
        if after is not None:
            shard, _ = optimization_barrier(shard, after)
        is_own = tf.range(self.replicas)[:, None] == self.rank
        # TensorFlow has no all-gather for a TPU, so each adds its shard to the others' zeros.
        return tf.reshape(self.all_reduce(tf.where(is_own, shard[None], tf.zeros([], shard.dtype))), [-1])


def collectives_for(runtime: Runtime) -> Collectives:
    if runtime.replicas == 1:
        return Collectives()
    return _TpuCollectives(runtime) if runtime.kind == "TPU" else _CpuOrGpuCollectives(runtime)
