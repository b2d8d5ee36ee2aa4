"""Recognising that a device ran out of memory, and getting its memory back afterwards."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from trainer.runtime.devices import Runtime

# The slack when comparing a card's memory use: more than a run's constants and inputs take.
_UNCERTAIN_BYTES = 8 * 2**20


class OutOfMemoryOnAllWorkers(tf.errors.ResourceExhaustedError):
    """Every worker raises this at the same point, with no collective in flight, so all can retry."""


@contextlib.contextmanager
def shared_with_workers(runtime: Runtime) -> Iterator[None]:
    """If one worker runs out of memory in the block, all raise. The block must hold no collective."""
    message = None
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        if not _is_exhausted_device(error):
            raise
        message = error.message
    if runtime.hosts.any(message is not None):
        raise OutOfMemoryOnAllWorkers(None, None, message or "Another worker ran out of memory.")


def _is_exhausted_device(error: tf.errors.OpError) -> bool:
    """TensorFlow raises the same error when the disk of its compilation cache is full."""
    is_disk_full = any(os.strerror(code) in error.message for code in (errno.ENOSPC, errno.EDQUOT))
    return isinstance(error, tf.errors.ResourceExhaustedError) and not is_disk_full


def is_out_of_memory(error: tf.errors.OpError, runtime: Runtime) -> bool:
    if _is_exhausted_device(error):
        return True
    # When one card runs out, the error that arrives may be that of another card's NCCL call, which was
    # cancelled. Within one process, nothing else cancels a step without raising an error of its own.
    shares_nccl = runtime.kind == "GPU" and runtime.replicas > runtime.workers == 1
    return shares_nccl and isinstance(error, tf.errors.CancelledError)


def bytes_in_use(runtime: Runtime) -> np.ndarray:
    """The memory in use on each of this process's GPUs. The array is empty if it has none."""
    cards = [device for device in runtime.local_devices if "GPU" in device]
    return np.array([tf.config.experimental.get_memory_info(card)["current"] for card in cards], np.int64)


def free(variable: tf.Variable) -> None:
    """Frees the variable's buffer now, even if graphs or tracebacks still refer to the variable."""
    with tf.device(variable.device):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], variable.dtype))


class DonatedVariables:
    """The variables of one card that XLA updates in place.

    A program that cannot get its memory frees their buffers, though the variables still point to them.
    TensorFlow would later free them a second time, which aborts the process.
    """

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        self.variables = list(variables)
        self.device = self.variables[0].device
        self._bytes_at_rest = self._bytes_in_use()

    def _bytes_in_use(self) -> int:
        return tf.config.experimental.get_memory_info(self.device)["current"]

    def forget_freed_buffers(self) -> None:
        """Leaks the buffers that XLA has already freed, to prevent a double free. The card must be idle.

        No API says whether they were freed. Either all or none were, so the drop in memory use tells.
        """
        size = sum(variable.shape.num_elements() * variable.dtype.size for variable in self.variables)
        returned = self._bytes_at_rest - self._bytes_in_use()
        if returned + _UNCERTAIN_BYTES < size / 2:
            return
        with tf.device(self.device):
            dangling = [
                tf.raw_ops.ReadVariableOp(resource=each.handle, dtype=each.dtype) for each in self.variables
            ]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dangling))  # never released, not even as Python exits
