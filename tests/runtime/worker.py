"""Starts worker processes on loopback for test_peers.py.

Importing TensorFlow takes seconds, so workers are forked from a server that has imported it and
run nothing. Each is still its own process, with its own gRPC server.
"""

import contextlib
import ctypes
import faulthandler
import gc
import json
import logging
import multiprocessing
import os
import random
import socket
import time

import numpy as np

from trainer.config import Hardware
from trainer.errors import TrainerError
from trainer.runtime.environment import prepare

prepare()

import tensorflow as tf  # noqa: E402

from trainer.runtime import host_collectives  # noqa: E402
from trainer.runtime.devices import connect  # noqa: E402
from trainer.runtime.peers import watching_peers  # noqa: E402
from trainer.runtime.signals import stop_requests  # noqa: E402

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


def free_ports(count):
    """Consecutive ports, from below the range that outgoing connections take theirs from."""
    while True:
        first = random.SystemRandom().randrange(10000, 30000)
        ports = list(range(first, first + count))
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
            return ports


def tf_config(ports, index):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}


class Worker:
    def __init__(self, scenario, environment, log, timeout, replicas=1):
        self._log = log
        log.touch()
        self.process = _processes.Process(
            target=_main, args=(scenario, environment, log, timeout, replicas), daemon=True
        )
        self.process.start()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        deadline = time.monotonic() + 60
        while text not in self.output:
            assert self.process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def exit_code(self, within=30):
        self.process.join(within)
        return self.process.exitcode

    def signal(self, number):
        os.kill(self.process.pid, number)


class Job:
    """What a scenario works with."""

    def __init__(self, runtime, stop):
        self.runtime, self.stop = runtime, stop

        def replica(value):
            placed = tf.identity(value)  # A function's own argument has no device to reduce to.
            return tf.distribute.get_replica_context().all_reduce("sum", placed, runtime.communication)

        self._step = tf.function(lambda value: runtime.strategy.run(replica, (value,)), autograph=False)

    def all_reduce(self, value):
        with host_collectives.waiting():
            return float(self._step(tf.fill([1000], float(value)))[0])

    def gather(self, values, dtype=np.int64):
        return self.runtime.hosts.all_gather_array(np.array(values, dtype))

    def variable(self, scale=1.0, dtype=tf.float32):
        with self.runtime.strategy.scope():
            return tf.Variable(scale * (self.runtime.worker_index + 1), dtype=dtype)


def say(*words):
    print(*words, flush=True)


def _main(scenario, environment, log, timeout, replicas):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    os.environ.update(environment)
    gc.freeze()  # Collecting the imported modules would copy their pages, which takes a second.
    logging.basicConfig()
    code = 0
    try:
        with stop_requests() as stop:
            runtime = connect(Hardware(peer_timeout_seconds=timeout, cpu_replicas=replicas))
            with watching_peers(runtime, timeout, lambda message: say("on_lost:", message)):
                scenario(Job(runtime, stop))
    except TrainerError as error:
        say("raised:", error)
        code = error.exit_code
    # multiprocessing would skip Python's shutdown, which is where TensorFlow tends to hang or abort.
    ctypes.pythonapi.Py_Exit(code)
