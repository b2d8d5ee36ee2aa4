import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tests.support import jobs
from trainer.parallel.collectives import _TpuCollectives, collectives_for
from trainer.runtime.devices import connect


def sum_on_cpus(collectives, values):
    """A CPU cannot run CrossReplicaSum, but building the op checks that it takes this type."""
    with tf.Graph().as_default():
        tf.raw_ops.CrossReplicaSum(input=tf.zeros([1], values.dtype), group_assignment=[collectives.ranks])
    return tf.distribute.get_replica_context().all_reduce("SUM", values)


@pytest.mark.parametrize("kind", ["CPU", "TPU"])
def test_bytes_are_gathered_bit_for_bit(kind, monkeypatch):
    monkeypatch.setattr(_TpuCollectives, "all_reduce", sum_on_cpus)
    runtime = dataclasses.replace(connect(jobs.config({"Hardware_cpu_replicas": 2}).hardware), kind=kind)
    collectives, strategy = collectives_for(runtime), runtime.strategy
    # As float64, these are signalling NaNs, a negative zero and a subnormal, which arithmetic would alter.
    fragile = np.array([0x7FF0000000000001, 0xFFF4000000000001, 2**63, 1], np.uint64).view(np.uint8)
    shards = np.random.default_rng(0).integers(0, 256, (2, 384), np.uint8)
    shards[:, : fragile.size] = fragile

    def gather():
        own = tf.gather(shards, tf.convert_to_tensor(collectives.rank))
        together = collectives.start_all_gather([tf.cast(own[:128], tf.bfloat16), own], after=own)
        return collectives.all_gather(own), *together.result()

    found = strategy.experimental_local_results(tf.function(lambda: strategy.run(gather))())
    for alone, floats, beside_floats in found:
        np.testing.assert_array_equal(alone.numpy(), shards.ravel(), strict=True)
        np.testing.assert_array_equal(beside_floats.numpy(), shards.ravel(), strict=True)
        np.testing.assert_array_equal(tf.cast(floats, tf.uint8), shards[:, :128].ravel())
