"""Joins worker processes into one strategy, and lets their hosts exchange arrays."""

import contextlib
import contextvars
import ctypes
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy, mirrored_strategy
from tensorflow.python.eager import context

from trainer.errors import UserError
from trainer.runtime.cluster import Cluster

# Group keys, far above those that strategies count up to. The heartbeat has its own, since it runs
# in a thread and in no fixed order with the job's exchanges.
JOB_GROUP = 1_000_000
HEARTBEAT_GROUP = 1_000_001

# A gRPC message over 2 GiB ends the worker that receives it. Small slices also keep the copies small.
SLICE_BYTES = 64 * 2**20

# All workers meet each kind of array in the same order, so they number them alike.
_instances: dict[int, dict[tuple[tuple[int, ...], str], int]] = {JOB_GROUP: {}, HEARTBEAT_GROUP: {}}

# TensorFlow's own timeout frees a collective that is still running, which now and then crashes the
# process. So peers.py aborts long waits first, and that timeout comes this much later, as a backstop.
BACKSTOP_SECONDS = 2.0
_waiting_since: dict[int, float] = {}  # by thread
_broadcasts = contextvars.ContextVar("broadcasts", default=True)


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Marks a call that may block until the other workers have made it too."""
    _waiting_since[threading.get_ident()] = time.monotonic()
    try:
        yield
    finally:
        del _waiting_since[threading.get_ident()]


def longest_wait() -> float:
    return max((time.monotonic() - since for since in _waiting_since.copy().values()), default=0.0)


def join(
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
    _adapt_broadcast(strategy.extended)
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


def _adapt_broadcast(extended: Any) -> None:
    """Makes it optional, and lets it take bfloat16, which its op does not."""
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


def gather(
    values: np.ndarray, index: int, workers: int, timeout: float, group: int = JOB_GROUP
) -> np.ndarray:
    """Every worker's values, stacked in worker order. Returns once all have called it."""
    flat = values.reshape(-1)
    gathered = np.empty((workers, flat.size), values.dtype)
    for cells in _slices(flat.size, workers * values.itemsize):
        # A sum of rows, as an all-gather orders them by device name.
        rows = np.zeros_like(gathered[:, cells])
        rows[index] = flat[cells]
        gathered[:, cells] = _sum_over_workers(rows, workers, timeout, group)
    return gathered.reshape(workers, *values.shape)


def broadcast(values: np.ndarray, index: int, workers: int, timeout: float) -> np.ndarray:
    """The chief's values. Of the other workers' arrays, only the shape and type are read."""
    flat = values.reshape(-1) if index == 0 else np.zeros(values.size, values.dtype)
    for cells in _slices(flat.size, values.itemsize):
        received = _sum_over_workers(flat[cells], workers, timeout, JOB_GROUP)
        if index != 0:
            flat[cells] = received
    return flat.reshape(values.shape)


def _slices(size: int, cell_bytes: int) -> list[slice]:
    """An empty array has one slice too, so that the workers still meet."""
    step = max(1, SLICE_BYTES // cell_bytes)
    return [slice(start, start + step) for start in range(0, max(1, size), step)]


def _sum_over_workers(values: np.ndarray, workers: int, timeout: float, group: int) -> np.ndarray:
    kinds = _instances[group]
    instance = kinds.setdefault((values.shape, values.dtype.name), len(kinds))
    with waiting(), tf.device("/device:CPU:0"):
        total = tf.raw_ops.CollectiveReduceV2(
            # The op cannot take an empty array.
            input=values if values.size else np.zeros(1, values.dtype),
            group_size=workers,
            group_key=group,
            # Instance keys, too, must differ between groups.
            instance_key=group + 2 * instance,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            communication_hint="ring",
            timeout_seconds=timeout,
        )
    return total.numpy() if values.size else values


def has_died(index: int, seconds: float) -> bool:
    """Whether a worker's process is gone or is a new one. One that is only slow to answer has not died."""
    task = f"/job:worker/replica:0/task:{index}"
    try:
        context.context().check_collective_ops_peer_health(task, timeout_in_ms=int(1000 * seconds))
    except (tf.errors.UnavailableError, tf.errors.FailedPreconditionError):
        return True
    except tf.errors.DeadlineExceededError:
        return False
    return False


def abort(reason: str) -> None:
    """Makes every collective of this process, waiting or still to come, raise UnavailableError."""
    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, reason)
