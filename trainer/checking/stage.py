"""A stage of --mode=check trains for a few steps in one layout, and may repeat them from a checkpoint."""

import contextlib
import hashlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import more_itertools
import numpy as np

from trainer.checking import comparison
from trainer.checking.chief import run_on_chief
from trainer.checking.comparison import Arrays, Measurement
from trainer.checking.layouts import Layout, configure_layout
from trainer.checking.workload import LEARNING_RATE, STEPS, Workload, build_job
from trainer.checkpoints.format import DamagedCheckpoint
from trainer.checkpoints.loading import load_state
from trainer.checkpoints.store import CheckpointStore
from trainer.jobs.session import Session
from trainer.runtime.devices import Runtime
from trainer.tasks.base import total_loss
from trainer.training.resume import agree_on_job

_MOST_OVERFLOWS = 16  # The loss scale has then come down to 1.


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    seconds: float


def _hash_state(state: Mapping[str, np.ndarray]) -> dict[str, str]:
    return {name: hashlib.sha256(tensor.tobytes()).hexdigest() for name, tensor in state.items()}


class Stage:
    """Holds a model on its devices. Every worker of `runtime` must make the same calls."""

    def __init__(self, workload: Workload, layout: Layout, runtime: Runtime, scratch: Path) -> None:
        job = build_job(configure_layout(workload.config, layout, most_rows=len(workload.batch.examples)))
        # A frozen model's scores are cached. Each stage must compute its own, and leave none for training.
        job.datasets.cache_root = scratch
        self._runtime = runtime
        self._session = session = Session(job, runtime, workload.batch, samples=False)
        agree_on_job(session, {"Data.train": workload.batch.fingerprint})
        self.results: list[StepResult] = []
        self._start: Arrays = {}
        self._gradients: Arrays = {}
        self._saved_hashes: dict[str, str] = {}

        # The table must show what ran, and a small batch may need less than was asked for.
        self.layout = Layout.from_plan(session.plan, session.planner)
        if session.loader.load_batch(1).placement.used_micro_batches <= 1:
            self.layout = replace(self.layout, micro_batch_size=None)

    def _run_call(self, steps: range) -> list[StepResult]:
        # The schedule's rate for step 1 may be zero, which would leave the update untested.
        with contextlib.closing(self._session.calls([steps], rate_at=lambda _: LEARNING_RATE)) as calls:
            (prepared,) = calls
        started = time.perf_counter()
        metrics = self._session.runner(prepared.call).read_metrics()
        seconds = (time.perf_counter() - started) / len(steps)
        return [StepResult(total_loss(each.losses), each.update.grad_norm, seconds) for each in metrics]

    def _run_scaled_step(self, step: int) -> StepResult:
        """An overflow changes nothing but the loss scale, so the step is taken again until it counts."""
        seconds = []
        for _ in range(_MOST_OVERFLOWS):
            (result,) = self._run_call(range(step, step + 1))
            seconds.append(result.seconds)
            if not self._runtime.hosts.any(not math.isfinite(result.grad_norm)):
                break
        return replace(result, seconds=seconds[0])

    def _run_steps(self, steps: range) -> list[StepResult]:
        if self.layout.precision == "float16":
            return [self._run_scaled_step(step) for step in steps]
        calls = more_itertools.chunked(steps, self.layout.steps_per_call)
        return [result for call in calls for result in self._run_call(range(call[0], call[-1] + 1))]

    def finish_steps(self) -> Measurement:
        """Takes the steps after the first, and measures the result."""
        self.results[1:] = self._run_steps(range(2, STEPS + 1))
        state = self._session.state()
        weights = comparison.sample_state(state, "weights")
        with np.errstate(all="ignore"):
            return Measurement(
                losses=[result.loss for result in self.results],
                grad_norms=[result.grad_norm for result in self.results],
                gradients=self._gradients,
                updates={path: weights[path] - self._start[path] for path in weights},
                gradient_sizes=comparison.sample_gradient_sizes(state),
            )

    def _take_first_step(self, store: CheckpointStore | None) -> None:
        self._start = comparison.sample_state(self._session.state(), "weights")
        self.results = self._run_steps(range(1, 2))
        state = self._session.state()
        self._gradients = comparison.sample_state(state, "mean")
        if store is None:
            return
        self._saved_hashes = run_on_chief(self._runtime, lambda: _hash_state(state))
        store.save(1, self._session.train_state.sharded_state_dict(), {})
        store.wait()

    def train(self, store: CheckpointStore | None = None) -> Measurement:
        """Takes all the steps. With a store, it saves after the first."""
        self._take_first_step(store)
        return self.finish_steps()

    def restore(self, store: CheckpointStore) -> bool:
        """Forgets its steps and loads the checkpoint. Returns whether that was intact.

        A new session would be closer to a restart, but would compile everything again.
        """
        self._session.reset()
        try:
            load_state(self._session.train_state, store, store.open(1))
        except DamagedCheckpoint:
            return False
        return True

    def holds_saved_state(self) -> bool:
        """Whether the state equals the saved one, bit for bit."""
        state = self._session.state()
        return run_on_chief(self._runtime, lambda: _hash_state(state) == self._saved_hashes)
