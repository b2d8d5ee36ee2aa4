"""A watchdog that ends the job with exit code 75 when another worker or the TPU is lost."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.errors import Interrupted, TrainerError
from trainer.runtime import host_collectives, tpu
from trainer.runtime.devices import Runtime

logger = logging.getLogger("trainer")

_RUNNING, _DONE, _STOPPED, _FAILED = range(4)
_HEARTBEAT_SECONDS = 0.5
# How long the job has to stop by itself once a peer is lost.
_GRACE_SECONDS = 10.0
_RESUME = "Run the same command again to resume."
_CONNECTION_LOST = f"The connection to another worker was lost. {_RESUME}"
CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
)


@contextlib.contextmanager
def watching_peers(
    runtime: Runtime, timeout_seconds: float, on_lost: Callable[[str], None]
) -> Iterator[None]:
    """Turns the loss of a worker or a TPU into Interrupted. Every worker must enter it.

    If the job is stuck where no exception can reach it, another thread calls on_lost with the
    reason and ends the process. After their last all-reduce, workers may take as long as they like.
    """
    if runtime.workers == 1 and not runtime.host_device and runtime.kind != "TPU":
        yield
        return
    watchdog = _Watchdog(runtime, timeout_seconds, on_lost)
    outcome = _FAILED
    try:
        with watchdog.timing_variable_broadcasts():
            yield
        watchdog.wait_for_chief()
        outcome = _DONE
    except Interrupted:
        outcome = _STOPPED  # This sets no deadline for the others, since the chief may still be saving.
        raise
    except tf.errors.OpError as error:
        # A call that was queued behind one to a dead host fails as an internal error.
        if not (_means_lost_peer(error) or (runtime.pod and runtime.pod.find_silent_host())):
            raise
        raise Interrupted(watchdog.explain_error(error)) from error
    finally:
        watchdog.leave(outcome)


def _means_lost_peer(error: tf.errors.OpError) -> bool:
    # These come under other error codes: a peer that restarted, and NCCL's message for one that died.
    signs = ("incarnation", "remote process exited")
    return isinstance(error, CONNECTION_ERRORS) or any(sign in error.message.lower() for sign in signs)


class _Watchdog:
    """One thread that listens to the peers, and one that ends the process when a deadline passes."""

    def __init__(self, runtime: Runtime, timeout: float, on_lost: Callable[[str], None]) -> None:
        self._runtime = runtime
        self._timeout = timeout
        self._on_lost = on_lost
        self._grace = min(_GRACE_SECONDS, timeout)
        self._state = _RUNNING
        self._left = threading.Event()
        self._reason: str | None = None
        self._deadline = float("inf")
        self._broadcast_deadline = float("inf")
        self._heartbeat_due = float("inf")
        self._listener = threading.Thread(target=self._listen, name="peer-listener", daemon=True)
        self._listener.start()
        self._enforcer = threading.Thread(target=self._enforce_deadlines, name="peer-deadline", daemon=True)
        self._enforcer.start()

    def _listen(self) -> None:
        if self._runtime.workers > 1:
            self._exchange_heartbeats()
        elif self._runtime.pod:
            self._poll_pod(self._runtime.pod)

    def _exchange_heartbeats(self) -> None:
        """All-gathers the workers' states until one leaves, which all of them see in the same round."""
        heartbeat = dataclasses.replace(self._runtime.hosts, group=host_collectives.HEARTBEAT_GROUP)
        while True:
            own = np.array(self._state, np.int64)
            self._heartbeat_due = time.monotonic() + 2 * _HEARTBEAT_SECONDS
            try:
                # An array takes one collective, where `all_gather` would take two.
                states = list(heartbeat.all_gather_array(own))
            except tf.errors.OpError as error:
                self._abort(self._reason or self._describe_error(error), self._grace)
                return
            finally:
                self._heartbeat_due = float("inf")
            if own != _RUNNING:
                return
            if _FAILED in states:
                # This worker may be about to meet the same error, so it gets time to report its own.
                self._abort(f"Worker {states.index(_FAILED)} failed; its log has the cause.", self._timeout)
                return
            if _STOPPED in states:
                self._reason = f"Worker {states.index(_STOPPED)} was stopped. {_RESUME}"
            if any(state != _RUNNING for state in states):
                return
            self._left.wait(_HEARTBEAT_SECONDS)

    def _poll_pod(self, pod: tpu.Pod) -> None:
        """Calls to a pod that has been taken away may never return, so its health is polled separately."""
        healthy_at = time.monotonic()
        while not self._left.wait(tpu.POLL_SECONDS):
            try:
                problem = pod.check_health()
            except Interrupted as error:
                self._abort(str(error), self._grace)
                return
            except TrainerError:  # The pod may be deleted, or our credentials may just have expired.
                problem = pod.find_silent_host()
            if not problem:
                healthy_at = time.monotonic()
            elif time.monotonic() - healthy_at > self._timeout:
                self._abort(f'The TPU "{pod.name}" stayed unhealthy ({problem}). {_RESUME}', self._grace)
                return

    def _abort(self, reason: str, seconds: float) -> None:
        """Fails all collectives, and gives the job `seconds` to end before the process is killed."""
        self._reason = reason
        self._deadline = time.monotonic() + seconds
        if self._runtime.workers > 1:
            host_collectives.abort(reason)

    def _enforce_deadlines(self) -> None:
        while time.monotonic() < min(self._deadline, self._broadcast_deadline):
            if self._left.wait(0.1):
                return
            if self._runtime.workers > 1 and not self._reason:
                self._check_waits()
        reason = self._reason or self._timeout_message()
        logger.error(reason)
        # The report may itself block, on a network that has just gone.
        report = threading.Thread(target=self._on_lost, args=(reason,), daemon=True)
        report.start()
        report.join(_GRACE_SECONDS)
        os._exit(Interrupted.exit_code)

    def _check_waits(self) -> None:
        if host_collectives.longest_wait() > self._timeout:
            self._abort(self._timeout_message(), self._grace)
            return
        gone = self._heartbeat_is_late() and self._next_worker_has_died()
        # Check again, since the worker may have exited normally after a heartbeat that arrived meanwhile.
        if gone and self._heartbeat_is_late():
            self._abort(_CONNECTION_LOST, self._grace)

    def _heartbeat_is_late(self) -> bool:
        return time.monotonic() > self._heartbeat_due

    def _next_worker_has_died(self) -> bool:
        """Probes the next worker in the ring.

        In a ring all-reduce, a worker waits for the next to fetch its data. It has no open RPC meanwhile,
        so nothing would fail if that worker died.
        """
        following = (self._runtime.worker_index + 1) % self._runtime.workers
        return host_collectives.has_died(following, _HEARTBEAT_SECONDS)

    def timing_variable_broadcasts(self) -> contextlib.AbstractContextManager[None]:
        """Sets a deadline on creating a variable, since the broadcast of its value has no timeout."""

        def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
            self._broadcast_deadline = time.monotonic() + self._timeout
            try:
                return next_creator(**arguments)
            finally:
                self._broadcast_deadline = float("inf")

        return tf.variable_creator_scope(create) if self._runtime.workers > 1 else contextlib.nullcontext()

    def explain_error(self, error: tf.errors.OpError) -> str:
        if not self._reason and self._runtime.pod:
            try:
                self._runtime.pod.check_health()
            except TrainerError as cause:
                return str(cause)
        return self._reason or self._describe_error(error)

    def _describe_error(self, error: tf.errors.OpError) -> str:
        if self._runtime.workers == 1:
            return f"The connection to the TPU was lost. {_RESUME}"
        if isinstance(error, tf.errors.DeadlineExceededError):
            return self._timeout_message()
        return _CONNECTION_LOST

    def _timeout_message(self) -> str:
        return f"A worker was silent for {self._timeout:g} s (Hardware.peer_timeout_seconds). {_RESUME}"

    def wait_for_chief(self) -> None:
        """Holds a finished worker until the chief has exported.

        Schedulers do not restart a worker that exited with 0, so a chief that was lost after that
        would come back to wait for it for ever.
        """
        if self._runtime.is_chief:
            return
        self._listener.join()
        if self._reason:
            raise Interrupted(self._reason)

    def leave(self, outcome: int) -> None:
        self._state = outcome
        self._left.set()
        if self._runtime.workers == 1:
            self._listener.join(_HEARTBEAT_SECONDS)
            return
        # A thread that is still inside TensorFlow when Python exits aborts the process.
        self._enforcer.join(self._grace)
        self._listener.join(self._grace if outcome == _FAILED else self._timeout)
        if self._listener.is_alive():
            host_collectives.abort("This worker has left.")
            self._listener.join(self._grace)
        # This process serves its part of the last exchange, which may still be on its way out.
        time.sleep(_HEARTBEAT_SECONDS)
