"""Stand-ins for a TPU pod: its hosts, and the strategy that needs its chips."""

import os
import subprocess
import sys

import tensorflow as tf

from trainer.engine.runner import StepRunner
from trainer.parallel.collectives import _TpuCollectives
from trainer.runtime import machine

_HOSTS = """
import resource, sys
sys.modules["trainer"] = None
import tensorflow as tf
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
servers = [
    tf.distribute.Server({"worker": sys.argv[1:]}, "worker", task) for task in range(len(sys.argv) - 1)
]
print("ready", flush=True)
sys.stdin.read()
"""


def start_hosts(addresses, empty_folder):
    """Plain TensorFlow servers, which can neither import the trainer nor write a file."""
    command = [sys.executable, "-I", "-c", _HOSTS, *addresses]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=empty_folder, text=True, **pipes)


def coordinate():
    """Makes each host's CPU a replica. Relative paths now lead to files that the hosts do not have."""

    def strategy(resolver):
        hosts = range(resolver.cluster_spec().num_tasks("worker"))
        devices = [f"/job:worker/replica:0/task:{host}/device:CPU:0" for host in hosts]
        with tf.Graph().as_default():  # Anywhere else, it declines to span hosts.
            return tf.distribute.MirroredStrategy(devices)

    os.chdir(os.environ["COORDINATOR_FOLDER"])
    machine.has_tpu_build = lambda: True
    tf.tpu.experimental.initialize_tpu_system = lambda resolver: None
    tf.distribute.TPUStrategy = strategy
    # A CPU has no CrossReplicaSum.
    _TpuCollectives.all_reduce = lambda self, values: tf.distribute.get_replica_context().all_reduce(
        "SUM", values
    )


def coordinate_with_little_memory():
    """A host then runs out of memory unless it gets one row at a time."""
    coordinate()
    run_steps = StepRunner._run_steps

    def greedy(self, run, steps, counts, requests):
        if self.plan.micro_batch_size == 1:
            return run_steps(self, run, steps, counts, requests)
        size = tf.cast(tf.shape(steps[0].buffer)[:1], tf.int64) * 2**50
        return tf.fill(size, 1.0)[None, :1]

    StepRunner._run_steps = greedy


class _Core(str):
    """A CPU device's name that TPUStrategy takes for a core's."""

    def __contains__(self, text):
        return text == "device:TPU:" or super().__contains__(text)


def tpu_strategy_that_only_traces(cores):
    """The real TPUStrategy, with its variables on logical CPUs. Its graphs need a TPU to run."""
    names = [_Core(f"/job:localhost/replica:0/task:0/device:CPU:{core}") for core in range(cores)]
    metadata = tf.tpu.experimental.TPUSystemMetadata(
        num_cores=cores,
        num_hosts=1,
        num_of_cores_per_host=cores,
        topology=None,
        devices=[tf.config.LogicalDevice(name, "TPU") for name in names],
    )
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec({}))
    resolver.get_tpu_system_metadata = lambda: metadata
    return tf.distribute.TPUStrategy(resolver)
