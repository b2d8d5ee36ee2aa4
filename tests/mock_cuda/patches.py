"""Replaces the few things in the trainer that need computed values, which mock cards do not give.

`mock.patch.object` raises if its target is gone, so a rename in the trainer cannot go unnoticed.
"""

import functools
import os
import sys
import time
import types
from unittest import mock

from tests.mock_cuda.counters import counts


def apply() -> None:
    """Call this before running the trainer, in a process that was started with `build.environment()`."""
    counts()  # This raises off the mock, where the patches would falsify a real run.
    if "tensorflow" in sys.modules:
        _patch_trainer()
        return

    # The patches import TensorFlow, which must wait until the job's Hardware has set its flags.
    from trainer.runtime import environment

    prepare = environment.prepare

    def prepare_and_patch(*args, **kwargs):
        prepare(*args, **kwargs)
        _patch_trainer()

    _replace(environment, "prepare", prepare_and_patch)


@functools.cache
def _patch_trainer() -> None:
    _pass_kernel_check()
    _zero_step_figures()
    _number_ranks_in_order()
    _size_all_reduces_on_host()
    if os.environ.get("MOCK_CUDA_SHOW", "0") not in ("", "0"):
        _print_step_counts()


def _replace(owner, name, replacement) -> None:
    mock.patch.object(owner, name, replacement).start()


def _pass_kernel_check() -> None:
    """The start-up check compares values, so it would turn our kernels off. The pass is never recorded."""
    from trainer.planning import kernel_check

    _replace(kernel_check, "_run_trials", lambda *args: {})
    _replace(kernel_check, "write_record", lambda *args: None)


def _zero_step_figures() -> None:
    """Stale memory could read as a NaN loss, or as a request to stop or save. The copy still happens."""
    from trainer.engine.step import Figures

    from_row = Figures.from_row
    _replace(Figures, "from_row", staticmethod(lambda terms, row: from_row(terms, [0.0] * len(row))))


def _number_ranks_in_order() -> None:
    """A replica finds its rank with an argmin on its card, and the host picks shards by that rank."""
    from trainer.runtime.exchange import _OnCpusOrGpus

    connect = _OnCpusOrGpus.__init__

    def connect_in_order(exchange, runtime):
        connect(exchange, runtime)
        exchange.places = list(range(exchange.replicas))

    _replace(_OnCpusOrGpus, "__init__", connect_in_order)


def _size_all_reduces_on_host() -> None:
    """tf.distribute's all-reduce multiplies each tensor's dimensions on the card, to split the result."""
    import tensorflow as tf
    from tensorflow.python.distribute import cross_device_utils

    def reduce_prod(shape):
        # A product of one element needs no kernel, and keeps the copies to the card and back.
        known = tf.get_static_value(shape)
        return tf.reduce_prod(shape if known is None else tf.constant([known.prod()], tf.int32))

    math_ops = vars(cross_device_utils.math_ops) | {"reduce_prod": reduce_prod}
    _replace(cross_device_utils, "math_ops", types.SimpleNamespace(**math_ops))


def _print_step_counts() -> None:
    from trainer.engine.runner import StepRunner

    run_steps = StepRunner.__call__

    def run_and_print(*args, **kwargs):
        before = counts()
        started = time.process_time()
        queued = run_steps(*args, **kwargs)
        queued.figures()  # This waits for the step, so that all of its work is counted.
        milliseconds = 1000 * (time.process_time() - started)
        made = {name: value for name, value in sorted((counts() - before).items()) if "stub:" not in name}
        print(f"{milliseconds:.1f} ms of CPU: {made}", flush=True)
        return queued

    _replace(StepRunner, "__call__", run_and_print)
