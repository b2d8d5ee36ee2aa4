"""`python -m trainer` on mock cards, with a line of JSON for each training step in the file PROBE_RECORD."""

import ctypes
import json
import os
import runpy
import sys

from tests.mock_cuda import patches
from tests.mock_cuda.counters import counts

STEP_BEGINS = "The step begins."
STEP_ENDS = "The step ends."


def record_steps():
    import tensorflow as tf

    from trainer.engine.runner import StepRunner
    from trainer.jobs import session

    # TensorFlow then prints the device of each op when it first meets a function.
    tf.debugging.set_log_device_placement(True)
    # With no input thread, a step's counts hold its own copies and no other's.
    session.prefetch = lambda prepare, keys: (prepare(key) for key in keys)
    prepare, run = StepRunner.prepare, StepRunner.__call__

    def note_and_prepare(runner, steps):
        print(STEP_BEGINS, flush=True)
        runner.counts_before = counts()
        return prepare(runner, steps)

    def run_and_record(runner, call, *requests):
        queued = run(runner, call, *requests)
        print(STEP_ENDS, flush=True)
        cards = runner.runtime.local_devices
        record = {
            "counts": counts() - runner.counts_before,
            "micro_batches": int(call.steps[0].micro_batches),
            "peak": max(tf.config.experimental.get_memory_info(card)["peak"] for card in cards),
            "plan": runner.plan.footprint.total,
        }
        with open(os.environ["PROBE_RECORD"], "a") as file:
            print(json.dumps(record), file=file)
        return queued

    StepRunner.prepare, StepRunner.__call__ = note_and_prepare, run_and_record


def set_up_fork():
    """Does for a fork what loading the mock and starting this module do for a new process."""
    from trainer.config import Hardware
    from trainer.runtime import compilation_cache

    ctypes.CDLL("libcuda.so.1").mock_cuda_read_settings()
    compilation_cache.set_flags(Hardware())
    sys.orig_argv[2] = __name__  # A run that starts itself again must be probed too.
    patches.apply(also=record_steps)


if __name__ == "__main__":
    patches.apply(also=record_steps)
    runpy.run_module("trainer", run_name="__main__", alter_sys=True)
