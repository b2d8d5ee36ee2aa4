"""All-reduce, reduce-scatter and all-gather. Unlike tf.distribute's, they work in nested tf.functions."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from trainer.runtime.devices import Runtime
from trainer.runtime.host_collectives import waiting
from trainer.tracing.functions import optimization_barrier

# These keys lie above those of runtime/host_collectives.py. TensorFlow remembers each group's devices for the
# life of the process, so each set of devices gets its own group key.
_FIRST_GROUP = 2_000_000
_FIRST_INSTANCE = 3_000_000
# All workers trace the same collectives in the same order, so they number them alike.
_instances: dict[tuple[Any, ...], int] = {}
_SUM = {"merge_op": "Add", "final_op": "Id"}
# Bytes are joined and split as this type. A GPU cannot split int64, and oneDNN would take over float32.
_WORD = tf.float64
# TensorFlow's all-gather lacks these types. It only copies, so their bits can travel as another type.
_SENT_AS = {tf.bfloat16: tf.float16, tf.uint8: _WORD}


def per_replica_variable(value: tf.Tensor | Callable[[], tf.Tensor]) -> tf.Variable:
    """Makes a variable whose value may differ between replicas. Call it inside a strategy's scope."""
    return tf.Variable(value, trainable=False, synchronization=tf.VariableSynchronization.ON_READ)


def _view_as(vector: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The same bytes as a vector of another type. Nothing is copied."""
    if dtype == vector.dtype:
        return vector
    if dtype.size > vector.dtype.size:
        vector = tf.reshape(vector, [-1, dtype.size // vector.dtype.size])
    return tf.reshape(tf.bitcast(vector, dtype), [-1])


class PendingGather(NamedTuple):
    """An all-gather of several shards, beside which a program may run. Both fields trace ops when called."""

    result: Callable[[], list[tf.Tensor]]  # each shard's whole vector
    head_start: Callable[[], list[tf.Tensor]] = list  # what that program should wait for


class Collectives:
    """Collectives to call inside a replica, with static shapes. This base class serves a single replica."""

    replicas = 1
    ranks = [0]  # the ranks of this process's replicas
    is_detached = False

    def all_reduce(self, values: tf.Tensor) -> tf.Tensor:
        return values

    def reduce_scatter(self, whole: tf.Tensor) -> tf.Tensor:
        """Sums a vector over the replicas, and returns this replica's shard of the sum."""
        return whole

    def all_gather(self, shard: tf.Tensor, after: tf.Tensor | None = None) -> tf.Tensor:
        """Concatenates all shards by rank. It waits for `after`, so that the result is not held too early."""
        return shard

    def start_all_gather(self, shards: Sequence[tf.Tensor], after: tf.Tensor) -> PendingGather:
        """Like `all_gather` for each shard. Each must fill a whole number of 8-byte words."""
        gathered = [self.all_gather(shard, after) for shard in shards]
        return PendingGather(lambda: gathered)

    @contextlib.contextmanager
    def detached(self) -> Iterator[None]:
        """Replaces the collectives traced within by NaNs, so that one replica can run the graph alone."""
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
            # This variable is also the ordering token, which keeps a replica's collectives in order.
            self.rank = per_replica_variable(tf.zeros([], tf.int64))
        self.ranks = self._find_ranks(runtime.strategy)
        copies = runtime.strategy.experimental_local_results(self.rank)
        for rank, copy in zip(self.ranks, copies, strict=True):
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
        return self._run(tf.raw_ops.CollectiveReduceV2, values, values.shape, **_SUM)

    def reduce_scatter(self, whole: tf.Tensor) -> tf.Tensor:
        if self.on_gpus:
            shape = [whole.shape[0] // self.replicas]
            return self._run(tf.raw_ops.CollectiveReduceScatterV2, whole, shape, **_SUM)
        # Only NCCL has a reduce-scatter. tf.gather copies the shard; a slice would keep the sum alive.
        shards = tf.reshape(self.all_reduce(whole), [self.replicas, -1])
        return tf.gather(shards, tf.convert_to_tensor(self.rank))

    def all_gather(self, shard: tf.Tensor, after: tf.Tensor | None = None) -> tf.Tensor:
        sent = _view_as(shard, _SENT_AS.get(shard.dtype, shard.dtype))
        with tf.control_dependencies([] if after is None else [after]):
            received = self._run(tf.raw_ops.CollectiveGatherV2, sent, [self.replicas * sent.shape[0]])
        return _view_as(received, shard.dtype)

    def start_all_gather(self, shards: Sequence[tf.Tensor], after: tf.Tensor) -> PendingGather:
        """Sends all the shards as one message, since only one collective can overlap a GPU's program.

        TensorFlow makes NCCL's stream wait for all that is on the compute stream when a collective is queued
        (`NcclManager::RunCollective`), and it queues the next collective only when that one has finished. A
        second would therefore wait for the whole program.
        """
        with tf.control_dependencies([after]):
            words = [_view_as(shard, _WORD) for shard in shards]
            message = tf.concat(words, 0)
        received = self.all_gather(message)

        def result() -> list[tf.Tensor]:
            by_rank = tf.reshape(received, [self.replicas, -1])
            columns = tf.split(by_rank, [each.shape[0] for each in words], axis=1)
            return [
                _view_as(tf.reshape(column, [-1]), shard.dtype)
                for column, shard in zip(columns, shards, strict=True)
            ]

        return PendingGather(result, lambda: [_wait_for_card(message)] if self.on_gpus else [])


def _wait_for_card(vector: tf.Tensor) -> tf.Tensor:
    """Returns a tensor that exists only once a GPU has really computed `vector`, and not just queued it.

    Another thread queues a collective, and no op tells when it has. This wait gives that thread time to get
    ahead of the next program. It works because an int32 Identity takes its input in the host's memory.
    """
    return tf.identity(tf.cast(vector[:1], tf.int32))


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
        if shard.dtype != tf.uint8:
            return tf.reshape(self._stack_shards(shard), [-1])
        # A TPU cannot sum bytes, so each quarter of the shard fills one byte of an int32 vector. A bitcast
        # would need a last axis of 4, which a TPU pads to 128.
        shifts = tf.constant([[0], [8], [16], [24]])
        quarters = tf.cast(tf.reshape(shard, [4, -1]), tf.int32)
        words = self._stack_shards(tf.reduce_sum(tf.bitwise.left_shift(quarters, shifts), axis=0))
        received = tf.bitwise.right_shift(words[:, None], shifts) & 0xFF
        return tf.reshape(tf.cast(received, tf.uint8), [-1])

    def _stack_shards(self, shard: tf.Tensor) -> tf.Tensor:
        """TensorFlow has no all-gather for a TPU, so each replica adds its shard to the others' zeros."""
        is_own = tf.range(self.replicas)[:, None] == self.rank
        return self.all_reduce(tf.where(is_own, shard[None], tf.zeros([], shard.dtype)))


def collectives_for(runtime: Runtime) -> Collectives:
    if runtime.replicas == 1:
        return Collectives()
    return _TpuCollectives(runtime) if runtime.kind == "TPU" else _CpuOrGpuCollectives(runtime)
