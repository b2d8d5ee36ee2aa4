"""Connects the worker processes, and lets them exchange Python values and NumPy arrays.

These collectives run on the hosts' CPUs. Those of a training step, such as the all-reduce of
gradients, are in parallel/collectives.py.
"""

import contextlib
import contextvars
import ctypes
import json
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy, mirrored_strategy
from tensorflow.python.eager import context

from trainer.errors import UserError
from trainer.runtime.cluster import Cluster

# Collective group keys, far above those that tf.distribute assigns. The heartbeat and the checkpoints have
# their own groups, because their threads send in no fixed order with the job's own collectives.
JOB_GROUP = 1_000_000
HEARTBEAT_GROUP = 1_000_001
CHECKPOINT_GROUP = 1_000_002

# A gRPC message over 2 GiB ends the worker that receives it. Small slices also keep the copies small.
SLICE_BYTES = 64 * 2**20

# An instance key for each shape and dtype. All workers see these in the same order, so their keys agree.
_instances: dict[int, dict[tuple[tuple[int, ...], str], int]] = {
    JOB_GROUP: {},
    HEARTBEAT_GROUP: {},
    CHECKPOINT_GROUP: {},
}

# TensorFlow's own timeout frees a collective that is still running, which now and then crashes the
# process. So peers.py aborts long waits first, and that timeout comes this much later, as a backstop.
BACKSTOP_SECONDS = 2.0
_waiting_since: dict[int, float] = {}  # by thread
_broadcasts = contextvars.ContextVar("broadcasts", default=True)


@dataclass(frozen=True)
class HostCollectives:
    """All workers must make the same calls in the same order. Each returns once all have made it."""

    rank: int  # 0 for the chief
    workers: int
    timeout: float
    group: int = JOB_GROUP
    has_timeout: bool = True  # Without one, only the heartbeat notices that a worker is lost.

    Error: ClassVar = tf.errors.OpError  # what a collective raises when a worker is lost

    def for_checkpoints(self) -> "HostCollectives":
        """Collectives that may run beside the job's, and that wait for however slow a disk."""
        return replace(self, group=CHECKPOINT_GROUP, has_timeout=False)

    def barrier(self) -> None:
        self.any(False)

    def any(self, flag: bool) -> bool:
        """Whether the flag is true on any worker."""
        return bool(self.all_gather_array(np.array([flag], np.int64)).any())

    def all_gather(self, value: Any) -> list[Any]:
        """Every worker's value, in rank order. Values travel as JSON, so a tuple comes back as a list."""
        text = json.dumps(value).encode()
        longest = int(self.all_gather_array(np.array([len(text)], np.int64)).max())
        # The op sums int64 words, so the text is padded with spaces to a whole number of them.
        words = np.frombuffer(text.ljust(longest + -longest % 8), np.int64)
        return [json.loads(row.tobytes()) for row in self.all_gather_array(words)]

    def broadcast(self, value: Any) -> Any:
        """The chief's value, as JSON data. What the other workers pass is ignored."""
        text = np.frombuffer(json.dumps(value if self.rank == 0 else None).encode(), np.uint8)
        (length,) = self.broadcast_array(np.array([text.size], np.int64))
        received = self.broadcast_array(text if self.rank == 0 else np.zeros(length, np.uint8))
        return json.loads(received.tobytes())

    def all_gather_array(self, values: np.ndarray) -> np.ndarray:
        """Every worker's int64 or float32 array, as [workers, ...]. All must pass the same shape."""
        values = np.asarray(values)
        if self.workers == 1:
            return values[np.newaxis].copy()
        flat = values.reshape(-1)
        gathered = np.empty((self.workers, flat.size), values.dtype)
        for part in _split_into_slices(flat.size, self.workers * values.itemsize):
            # TensorFlow's all-gather orders its results by device name and not by rank. So each worker
            # fills its own row of zeros, and the rows are summed.
            rows = np.zeros_like(gathered[:, part])
            rows[self.rank] = flat[part]
            gathered[:, part] = self._all_reduce(rows)
        return gathered.reshape(self.workers, *values.shape)

    def broadcast_array(self, values: np.ndarray) -> np.ndarray:
        """The chief's array, bit for bit. The other workers pass any of the same shape and dtype."""
        if self.workers == 1:
            return values
        flat = values.reshape(-1) if self.rank == 0 else np.zeros(values.size, values.dtype)
        self._sum_bytes(flat, keeps_sum=self.rank != 0)
        return flat.reshape(values.shape)

    def merge(self, values: np.ndarray) -> None:
        """Completes the chief's contiguous array in place, bit for bit, with the other workers' values.

        All pass the same shape and dtype. Each value is held by one worker, and is zero on the others.
        """
        if self.workers > 1:
            self._sum_bytes(values.reshape(-1), keeps_sum=self.rank == 0)

    def _sum_bytes(self, values: np.ndarray, keeps_sum: bool) -> None:
        """Sums a vector as integers, in place, since a sum of floats would lose the sign of a zero."""
        octets = values.view(np.uint8)
        for part in _split_into_slices(octets.size, 1):
            own = octets[part]
            total = self._all_reduce(np.pad(own, (0, -own.size % 8)).view(np.int64))
            if keeps_sum:
                own[:] = total.view(np.uint8)[: own.size]

    def announce(self, number: int) -> None:
        """Sends a number from the chief to the workers that are in `await_announcement`."""
        if self.workers > 1:
            self._all_reduce(np.array([number], np.int64))

    def await_announcement(self) -> int:
        """Has no timeout, since the chief may be writing to a slow disk. The heartbeat notices its loss."""
        return int(replace(self, has_timeout=False)._all_reduce(np.zeros(1, np.int64))[0])

    def _all_reduce(self, values: np.ndarray) -> np.ndarray:
        instances = _instances[self.group]
        instance = instances.setdefault((values.shape, values.dtype.name), len(instances))
        with waiting() if self.has_timeout else contextlib.nullcontext(), tf.device("/device:CPU:0"):
            total = tf.raw_ops.CollectiveReduceV2(
                # The op cannot take an empty array.
                input=values if values.size else np.zeros(1, values.dtype),
                group_size=self.workers,
                group_key=self.group,
                # Instance keys, too, must differ between groups.
                instance_key=self.group + len(_instances) * instance,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="ring",
                timeout_seconds=self.timeout if self.has_timeout else 0,
            )
        return total.numpy() if values.size else values


def _split_into_slices(size: int, item_bytes: int) -> list[slice]:
    """An empty array has one slice too, so that its exchange is still a barrier."""
    step = max(1, SLICE_BYTES // item_bytes)
    return [slice(start, start + step) for start in range(0, max(1, size), step)]


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Marks a call that may block until the other workers have made it too."""
    _waiting_since[threading.get_ident()] = time.monotonic()
    try:
        yield
    finally:
        del _waiting_since[threading.get_ident()]


def longest_wait() -> float:
    """The seconds for which any thread of this process has been blocked in a collective."""
    return max((time.monotonic() - since for since in _waiting_since.copy().values()), default=0.0)


def join_cluster(
    cluster: Cluster, gpus: int, communication: tf.distribute.experimental.CommunicationOptions
) -> tf.distribute.Strategy:
    """Starts this worker's server. It does not wait for the others."""
    # TensorFlow's coordination service takes over SIGTERM, waits an hour for a missing worker and
    # treats one that has finished as dead. The health-check thread that stands in for it waits for
    # ever. Neither has a public switch. peers.py does their work.
    context.context().configure_coordination_service(service_type="")
    collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False
    # An extra reference keeps Python from destroying the context as it exits. That crashes, and so
    # loses the exit code, while a call to a missing peer is still being cancelled.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context.context()))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(cluster.addresses)}),
        task_type="worker",
        task_id=cluster.index,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, communication)
    except tf.errors.UnknownError as error:
        raise UserError(
            f"This worker cannot listen on {cluster.addresses[cluster.index]} ({error.message}). "
            "Free the port, or choose another in TF_CONFIG (under Slurm, in MASTER_PORT)."
        ) from error
    except RuntimeError as error:
        raise UserError(
            f"Several workers must connect before TensorFlow runs anything. Start a new process. ({error})"
        ) from error
    _patch_variable_broadcast(strategy.extended)
    return strategy


@contextlib.contextmanager
def without_broadcast() -> Iterator[None]:
    """For variables that every worker fills itself.

    A new variable's value otherwise comes from the chief in one gRPC message, which holds under 2 GiB.
    """
    token = _broadcasts.set(False)
    try:
        yield
    finally:
        _broadcasts.reset(token)


def _patch_variable_broadcast(extended: Any) -> None:
    """Patches the broadcast of a new variable's value, to make it optional and to support bfloat16."""
    from_chief = extended._get_variable_creator_initial_value
    from_first_replica = mirrored_strategy.MirroredExtended._get_variable_creator_initial_value

    def initial_value(replica_id: int, **arguments: Any) -> Any:
        # Only a worker's first replica takes part. The others copy its value.
        if replica_id != 0 or not _broadcasts.get():
            return from_first_replica(extended, replica_id=replica_id, **arguments)

        def broadcast() -> tf.Tensor:
            own = arguments["initial_value"]
            with tf.device(arguments["device"]):
                value = tf.convert_to_tensor(own() if callable(own) else own, arguments.get("dtype"))
                sent = tf.bitcast(value, tf.float16) if value.dtype == tf.bfloat16 else value
                as_sent = arguments | {"initial_value": sent, "dtype": sent.dtype}
                received = from_chief(replica_id=replica_id, **as_sent)()
                return tf.bitcast(received, tf.bfloat16) if value.dtype == tf.bfloat16 else received

        return broadcast

    extended._get_variable_creator_initial_value = initial_value


def has_died(index: int, seconds: float) -> bool:
    """Whether a worker's process is gone or is a new one. One that is only slow to answer has not died."""
    task = f"/job:worker/replica:0/task:{index}"
    try:
        context.context().check_collective_ops_peer_health(task, timeout_in_ms=int(1000 * seconds))
    except (tf.errors.UnavailableError, tf.errors.FailedPreconditionError):
        return True
    except tf.errors.DeadlineExceededError:
        pass
    return False


def abort(reason: str) -> None:
    """Makes every collective of this process, waiting or still to come, raise UnavailableError."""
    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, reason)
