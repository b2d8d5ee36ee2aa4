"""What the worker processes of test_peers.py do."""

import contextlib
import signal
import time
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.runtime.worker import say
from trainer.errors import Interrupted, UserError
from trainer.parallel.collectives import collectives_for
from trainer.runtime import host_collectives


def train(job):
    job.all_reduce(0)
    say("training")
    while not job.all_reduce(job.stop.is_set()):
        time.sleep(0.02)
    if job.runtime.is_chief:
        time.sleep(job.runtime.communication.timeout_seconds + 1)
        say("saved")
    raise Interrupted("Stopped by a signal.")


def exchange(job):
    runtime, index = job.runtime, job.runtime.worker_index
    assert (runtime.name, runtime.replicas, runtime.workers) == ("multi_worker", 3, 3)
    assert runtime.is_chief == (index == 0) and runtime.memory_bytes is None
    assert job.all_reduce(index) == 3
    assert job.variable().numpy() == 1
    assert job.variable(2.0**100, tf.bfloat16).numpy() == 2.0**100  # Far beyond float16.
    with runtime.strategy.scope():
        keras.layers.Dense(2).build((1, 2))
    # An error that the job handles must leave the collectives working.
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        tf.function(lambda x: tf.debugging.check_numerics(x, "x"), autograph=False)(tf.constant(np.nan))
    for _ in range(2):
        assert job.gather([2**62 + index]).tolist() == [[2**62 + n] for n in range(3)]
        assert job.gather([[index, 0.1]], np.float32).shape == (3, 1, 2)
        assert job.gather([]).shape == (3, 0)
    hosts = job.runtime.hosts
    assert hosts.all_gather({"text": "é" * 5 * index}) == [{"text": "é" * 5 * n} for n in range(3)]
    assert hosts.broadcast([index, None]) == [0, None]
    assert hosts.any(index == 2) and not hosts.any(False)
    say("index", index)


def exchange_in_slices(job):
    host_collectives.SLICE_BYTES = 1000
    reduce, sent = tf.raw_ops.CollectiveReduceV2, []

    def recorded(**arguments):
        sent.append(arguments["input"].nbytes)
        return reduce(**arguments)

    tf.raw_ops.CollectiveReduceV2 = recorded
    # Sizes that fill their last slice, and that do not. The transpose is not contiguous.
    for shape in [(), (0, 3), (250,), (37, 29), (2, 2**19)]:
        arrays = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
        arrays = np.stack([each.T for each in arrays])
        own = np.asarray(arrays[job.runtime.worker_index], order="F")
        if own.nbytes > 2**20:
            assert max(sent) == 1000
            host_collectives.SLICE_BYTES = 2**16
        tracemalloc.start()
        gathered = job.runtime.hosts.all_gather_array(own)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < gathered.nbytes + 2**20 + own.nbytes * (not own.flags.c_contiguous)
        np.testing.assert_array_equal(gathered, arrays, strict=True)
        np.testing.assert_array_equal(job.runtime.hosts.broadcast_array(own), arrays[0], strict=True)
    say("exchanged")


def answer_a_slow_chief(job):
    hosts = job.runtime.hosts
    whole = np.array([-0.0, 1.5, np.nan, -2.0, 1e-7], np.float16)
    own = np.where(np.arange(5) % 2 == hosts.rank, whole[::-1], np.float16(0))
    hosts.barrier()
    if job.runtime.is_chief:
        time.sleep(hosts.timeout + 1)
        hosts.announce(7)
    else:
        assert hosts.await_announcement() == 7
    hosts.merge(own)
    assert own.tobytes() == whole[::-1].tobytes() or not job.runtime.is_chief
    say("merged")


def finish_apart(last, job):
    job.all_reduce(1)
    if job.runtime.worker_index == last:
        time.sleep(job.runtime.communication.timeout_seconds + 1.5)
        say("exported")


def export_slowly(job):
    job.all_reduce(1)
    say("training")
    if job.runtime.is_chief:
        time.sleep(600)
    job.runtime.hosts.await_announcement()


def stall(stalled, operation, job):
    job.all_reduce(1)
    if job.runtime.worker_index == stalled:
        time.sleep(600)
    job.variable() if operation == "variable" else job.all_reduce(1)


def fail(job):
    job.all_reduce(1)
    if job.runtime.is_chief:
        raise UserError("The folder cannot be written.")
    job.gather([1])


def fail_apart(job):
    time.sleep(1.5 * job.runtime.is_chief)
    raise UserError("Row 3 has no label.")


def run_out_of_memory_at_once(job):
    strategy = job.runtime.strategy
    of_the_step = collectives_for(job.runtime)

    def replica(sides):
        context = tf.distribute.get_replica_context()
        side = sides[context.replica_id_in_sync_group]
        # Slow work for the larger side, so that the other replica is waiting by the time that it fails.
        with tf.control_dependencies([tf.random.normal([tf.minimum(side, 3000)] * 2)]):
            ones = tf.math.ceil(tf.random.uniform([side, side], minval=0.5))
        return of_the_step.all_reduce(tf.reduce_sum(ones))

    def step(sides):
        total = tf.function(lambda sides: strategy.run(replica, (sides,)), autograph=False)(
            tf.constant(sides)
        )
        return float(strategy.experimental_local_results(total)[0])

    with pytest.raises(tf.errors.ResourceExhaustedError):
        step([1, 2**28])
    say("total", step([1, 2]))


def die_between_calls(victim, job):
    """A sum of a few bytes starts with one worker waiting to be called, so it has no call that could fail."""
    for _ in range(2):
        job.gather([1])
    time.sleep(0.7)  # Until the heartbeat has settled into its rhythm.
    if job.runtime.worker_index == victim:
        signal.raise_signal(signal.SIGKILL)
    job.gather([1])
