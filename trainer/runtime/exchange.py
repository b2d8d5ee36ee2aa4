"""The collectives of a sharded step. Unlike a strategy's own, they run inside loops and nested functions."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.tf2xla.python import xla

from trainer.runtime import collectives
from trainer.runtime.devices import Runtime

# Above the keys of collectives.py. A process remembers each group's devices, so each set has its own.
_FIRST_GROUP = 2_000_000
_FIRST_INSTANCE = 3_000_000
# All workers trace the same collectives in the same order, so they number them alike.
_instances: dict[tuple[Any, ...], int] = {}


def per_replica_variable(value: tf.Tensor) -> tf.Variable:
    """Inside a strategy's scope: a variable whose copies may differ."""
    return tf.Variable(value, trainable=False, synchronization=tf.VariableSynchronization.ON_READ)


class Exchange:
    """Used inside a replica. A vector is cut into equal parts, and each replica owns one."""

    replicas: int
    places: list[int]  # of the parts that this process's replicas own

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def own_part_of_sum(self, whole: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def whole(self, part: tf.Tensor, after: tf.Tensor | None = None) -> tf.Tensor:
        """All parts in order. Without `after`, it is fetched at once, however late it is needed."""
        raise NotImplementedError

    def together(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        """The same tensors, none of which can be used before all are there."""
        return tf.identity_n(tensors)


class _OnCpusOrGpus(Exchange):
    def __init__(self, runtime: Runtime) -> None:
        self.replicas = runtime.replicas
        self.on_gpus = runtime.kind == "GPU"
        self.timeout = runtime.communication.timeout_seconds
        self.group = _FIRST_GROUP + 2 * runtime.replicas + self.on_gpus
        strategy = runtime.strategy
        with strategy.scope():
            # Each collective also takes this variable as a token, which keeps a replica's in order.
            self.place = per_replica_variable(tf.zeros([], tf.int64))
        # This forms the group too, in a collective that cannot run out of memory.
        with tf.device(runtime.host_device), collectives.waiting():
            places = tf.function(lambda: strategy.run(self._find_place), autograph=False)()
            self.places = [int(place) for place in strategy.experimental_local_results(places)]

    def _find_place(self) -> tf.Tensor:
        """A group orders its members by device name, which need not be the order of the replicas."""
        replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.float32)
        place = tf.argmin(tf.abs(self.whole(replica[None]) - replica))
        self.place.assign(place)
        return place

    def _run(self, collective: Any, values: tf.Tensor, **settings: str) -> tf.Tensor:
        kind = (self.group, collective.__name__, tuple(values.shape), values.dtype.name)
        return collective(
            input=values,
            group_size=self.replicas,
            group_key=self.group,
            instance_key=_instances.setdefault(kind, _FIRST_INSTANCE + len(_instances)),
            ordering_token=[self.place.handle],
            communication_hint="nccl" if self.on_gpus else "ring",
            timeout_seconds=self.timeout,
            **settings,
        )

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        return self._run(tf.raw_ops.CollectiveReduceV2, values, merge_op="Add", final_op="Id")

    def own_part_of_sum(self, whole: tf.Tensor) -> tf.Tensor:
        if self.on_gpus:
            part = self._run(tf.raw_ops.CollectiveReduceScatterV2, whole, merge_op="Add", final_op="Id")
            return tf.ensure_shape(part, [whole.shape[0] // self.replicas])
        # Only NCCL has a reduce-scatter. A gather copies the part, where a slice would keep all alive.
        return tf.gather(tf.reshape(self.sum(whole), [self.replicas, -1]), tf.convert_to_tensor(self.place))

    def whole(self, part: tf.Tensor, after: tf.Tensor | None = None) -> tf.Tensor:
        sent = tf.bitcast(part, tf.float16) if part.dtype == tf.bfloat16 else part  # the op has no bfloat16
        with tf.control_dependencies([] if after is None else [after]):
            received = self._run(tf.raw_ops.CollectiveGatherV2, sent)
        received = tf.ensure_shape(received, [self.replicas * part.shape[0]])
        return tf.bitcast(received, tf.bfloat16) if part.dtype == tf.bfloat16 else received


class _OnTpus(Exchange):
    def __init__(self, runtime: Runtime) -> None:
        self.replicas = runtime.replicas
        self.places = list(range(runtime.replicas))
        with runtime.strategy.scope():
            self.place = per_replica_variable(tf.zeros([], tf.int32))
        for place, copy in enumerate(runtime.strategy.experimental_local_results(self.place)):
            copy.assign(place)

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.CrossReplicaSum(input=values, group_assignment=[self.places])

    def own_part_of_sum(self, whole: tf.Tensor) -> tf.Tensor:
        part = gen_xla_ops.xla_reduce_scatter(whole, [self.places], scatter_dimension=0, reduce_op="Add")
        return tf.ensure_shape(part, [whole.shape[0] // self.replicas])

    def whole(self, part: tf.Tensor, after: tf.Tensor | None = None) -> tf.Tensor:
        if after is not None:
            part, _ = self.together(part, after)
        is_own = tf.range(self.replicas)[:, None] == self.place
        # TensorFlow has no all-gather for a TPU, so each adds its part to the others' zeros.
        return tf.reshape(self.sum(tf.where(is_own, part[None], tf.zeros([], part.dtype))), [-1])

    def together(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        return list(xla.optimization_barrier(*tensors))  # XLA sees through anything less


def exchange_for(runtime: Runtime) -> Exchange:
    return _OnTpus(runtime) if runtime.kind == "TPU" else _OnCpusOrGpus(runtime)
