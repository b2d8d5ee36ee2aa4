"""Replaces the few things in the trainer that need computed values, which mock cards do not give.

`mock.patch.object` raises if its target is gone, so a rename in the trainer cannot go unnoticed.
"""

import functools
import os
import sys
import time
import types
from collections.abc import Callable
from unittest import mock

from tests.mock_cuda.counters import counts


def apply(also: Callable[[], None] = lambda: None) -> None:
    """Call this before running the trainer, in a process that was started with `build.environment()`.

    `also` is called with the patches, once TensorFlow has been imported.
    """
    counts()  # This raises off the mock, where the patches would falsify a real run.

    @functools.cache
    def patch_trainer() -> None:
        _pass_kernel_check()
        _zero_step_figures()
        _zero_inference_results()
        if os.environ.get("MOCK_CUDA_SHOW", "0") not in ("", "0"):
            _print_step_counts()
        also()

    if "tensorflow" in sys.modules:
        patch_trainer()
        return

    # The patches import TensorFlow, which must wait until the job's Hardware has set its flags.
    from trainer.runtime import environment

    prepare = environment.prepare

    def prepare_and_patch(*args, **kwargs):
        prepare(*args, **kwargs)
        patch_trainer()

    _replace(environment, "prepare", prepare_and_patch)


def _replace(owner, name, replacement) -> None:
    mock.patch.object(owner, name, replacement).start()


def _pass_kernel_check() -> None:
    """The start-up check compares values, so it would turn our kernels off. The pass is never recorded."""
    from trainer.kernels import compilation
    from trainer.planning.kernels import check

    _replace(check, "_run_trials", lambda *args: {})
    write = compilation.write_record
    # A compiled kernel is still cached. The check's record is the only one that is just True.
    _replace(compilation, "write_record", lambda key, record: record is True or write(key, record))


def _zero_step_figures() -> None:
    """Stale memory could read as a NaN loss, or as a request to stop or save. The copy still happens."""
    from trainer.engine.runner import StepRunner
    from trainer.engine.step import StepMetrics

    run_steps = StepRunner.__call__

    def zeroed(queued):
        zeros = StepMetrics.from_row(queued.terms, [0.0] * StepMetrics.row_length(queued.terms))
        return [zeros for _ in queued.read_metrics()]

    def run_and_zero(runner, *args):
        queued = run_steps(runner, *args)
        on_cards = runner.runtime.kind == "GPU"  # The reference of --mode=check keeps its figures.
        return types.SimpleNamespace(read_metrics=functools.partial(zeroed, queued)) if on_cards else queued

    _replace(StepRunner, "__call__", run_and_zero)


def _zero_inference_results() -> None:
    """Stale memory could read as a token id beyond the vocabulary, or as a frozen model's NaN score."""
    import numpy as np
    import tensorflow as tf

    from trainer.engine.inference import Inference

    run = Inference._run

    def run_and_zero(inference, *args):
        results = run(inference, *args)
        return tf.nest.map_structure(np.zeros_like, results) if inference.runtime.kind == "GPU" else results

    _replace(Inference, "_run", run_and_zero)


def _print_step_counts() -> None:
    from trainer.engine.runner import StepRunner

    run_steps = StepRunner.__call__

    def run_and_print(*args, **kwargs):
        before = counts()
        started = time.process_time()
        queued = run_steps(*args, **kwargs)
        queued.read_metrics()  # This waits for the step, so that all of its work is counted.
        milliseconds = 1000 * (time.process_time() - started)
        made = {name: value for name, value in sorted((counts() - before).items()) if "stub:" not in name}
        print(f"{milliseconds:.1f} ms of CPU: {made}", flush=True)
        return queued

    _replace(StepRunner, "__call__", run_and_print)
