"""The plain outer loop round the compiled step: it logs, scores, saves and stops."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.engine import console
from trainer.engine.best import Best
from trainer.engine.flops import FlopCounter
from trainer.engine.journal import Journal, Status
from trainer.engine.meter import Meter
from trainer.engine.profiling import Profiler
from trainer.engine.session import Session
from trainer.engine.step import FLAGS, with_flags
from trainer.errors import Interrupted, TrainerError
from trainer.runtime import catalogue
from trainer.tasks.base import Scores

logger = logging.getLogger("trainer")

MOST_SKIPS = 50


@dataclass
class Position:
    """How far a run has come. With the arrays, this is a checkpoint."""

    step: int = 0
    window: dict[str, float] = field(default_factory=dict)
    best: Best = field(default_factory=Best)

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Position":
        return cls(record["step"], record["window"], Best(**record["best"]))


@dataclass(frozen=True)
class Hooks:
    save: Callable[[dict[str, Any]], None]
    check: Callable[[], None]  # raises if something failed in the background
    status: Status
    stop: threading.Event


class Loop:
    def __init__(self, session: Session, position: Position, hooks: Hooks) -> None:
        self.session, self.position, self.hooks = session, position, hooks
        self.training, self.saving = session.config.training, session.config.checkpoints
        self.eval_every = self.training.eval_every or session.feeder.order.steps_per_epoch
        self.journal = Journal(hooks.status.folder, position.step)
        runtime, known = session.runtime, catalogue.known_name(session.runtime.device_name)
        has_peak = known and runtime.precision != "float32"
        peak = catalogue.DEVICES[str(known)].peak_tflops * 1e12 * runtime.replicas if has_peak else None
        self.meter = Meter(FlopCounter(session.model), peak, position.window)
        self.scores: tuple[int, Scores] | None = None  # the latest, and its step
        self._saved_at = time.monotonic()
        self._in_flight: dict[str, tf.Tensor] | None = None

    @property
    def out_of_patience(self) -> bool:
        return self.position.best.evaluations_since >= (self.training.patience or math.inf)

    def _groups(self) -> Iterator[range]:
        """The steps of each call. A call ends wherever the host has something to do."""
        session, done = self.session, self.position.step
        periods = (self.training.log_every, session.inference and self.eval_every, self.saving.every_steps)
        while done < session.total_steps:
            ends = [done - done % period + period for period in periods if period]
            end = min(session.total_steps, done + session.plan.steps_per_call, *ends)
            yield range(done + 1, end + 1)
            done = end

    def _wishes(self) -> dict[str, bool]:
        minutes = (time.monotonic() - self._saved_at) / 60
        due = self.session.runtime.is_chief and minutes >= (self.saving.every_minutes or math.inf)
        return {"stop": self.hooks.stop.is_set(), "save": due}

    def _agreed(self, figures: dict[str, tf.Tensor]) -> dict[str, bool]:
        """What all workers will do after this call."""
        # The previous call's figures: waiting for those leaves the device a step to work on.
        previous, self._in_flight = self._in_flight, figures
        if self.session.runtime.workers == 1:
            return self._wishes()
        return {flag: previous is not None and bool(previous[flag].numpy()[-1]) for flag in FLAGS}

    def _call(self, arrays: dict[str, np.ndarray]) -> dict[str, tf.Tensor]:
        try:
            return self.session.step(with_flags(arrays, **self._wishes()))
        except tf.errors.InternalError:
            # A pod's calls are queued. When one fails, only its own results hold the cause.
            self.meter.read()
            raise

    def run(self) -> None:
        session, position = self.session, self.position
        if self.out_of_patience:
            return
        with (
            console.Progress("Training", position.step, session.total_steps) as progress,
            Profiler(session.config.run.profile_steps, self.hooks.status.folder) as profiler,
            contextlib.closing(session.calls(self._groups())) as calls,
        ):
            for feeds, arrays, waited in calls:
                with profiler.covering(feeds[0].step, feeds[-1].step):
                    figures = self._call(arrays)
                position.step = feeds[-1].step
                self.meter.add(feeds, figures, waited)
                progress.advance(position.step)
                self._after_call(self._agreed(figures), progress)
                if self.out_of_patience:
                    logger.info("Stopping early: no better score in %d evaluations.", self.training.patience)
                    return

    def _after_call(self, agreed: dict[str, bool], progress: console.Progress) -> None:
        step, last = self.position.step, self.position.step == self.session.total_steps
        evaluates = self.session.inference is not None and (last or step % self.eval_every == 0)
        saves = last or any(agreed.values()) or step % (self.saving.every_steps or math.inf) == 0
        logs = last or evaluates or step % self.training.log_every == 0
        self.hooks.check()
        if not (logs or saves or step % MOST_SKIPS == 0):
            return
        self.meter.read()
        if logs:
            saves |= self._log(evaluates, progress)
        self._refuse_divergence(last)
        # Weights that give only NaN must not push the last good checkpoint out.
        if saves and (self.meter.latest["skipped_in_a_row"] < 2 or last or agreed["stop"] or evaluates):
            started, self.position.window = time.monotonic(), dict(self.meter.window)
            self.hooks.status.update(step=step)
            self.hooks.save(asdict(self.position))
            self._saved_at, self._in_flight = time.monotonic(), self._only_stop(self._in_flight)
            self.meter.leave_out(self._saved_at - started)
        if agreed["stop"] and not last:
            raise Interrupted(f"Stopped and saved at step {step}. Run the same command again to resume.")

    @staticmethod
    def _only_stop(figures: dict[str, tf.Tensor] | None) -> dict[str, tf.Tensor] | None:
        """A wish to save that is still in flight has just been met."""
        return figures and figures | {"save": tf.zeros([1])}

    def _log(self, evaluates: bool, progress: console.Progress) -> bool:
        """Writes a line of metrics. Returns whether its evaluation calls for a checkpoint."""
        session, step, must_save = self.session, self.position.step, False
        line = self.meter.line(step, session.learning_rate(step), step / session.feeder.order.steps_per_epoch)
        progress.show(line)
        if evaluates and session.inference:
            scores = session.inference.evaluate()
            self.scores = (step, scores)
            line |= {f"eval_{name}": value for name, value in console.flat(scores.metrics).items()}
            console.show_scores(scores.metrics, f"Step {step}", classes=False)
            if metric := self.training.best_metric:
                must_save = self.position.best.offer(metric, scores.metrics, step) or self.out_of_patience
            self.meter.restart_clock()
        self.journal.write(line)
        self.hooks.status.update(step=step)
        return must_save

    def _refuse_divergence(self, last: bool) -> None:
        skips = int(self.meter.longest_skip)
        if skips < MOST_SKIPS and not (last and skips >= self.position.step):
            return
        finite = all(
            math.isfinite(value) for name, value in self.meter.latest.items() if name.startswith("losses/")
        )
        cause = (
            "the loss is finite, so the backward pass overflows"
            if finite
            else "the loss itself is not finite"
        )
        remedy = (
            'use Hardware.precision="bfloat16" or "float32"'
            if self.session.runtime.precision == "float16"
            else ""
        )
        raise TrainerError(
            f"The gradients were not finite for {skips} steps running, up to step {self.position.step}: "
            f"{cause}. Those steps changed no weight, and earlier checkpoints are kept. "
            f"Lower Optimizer.learning_rate, check the model and labels{remedy and f', or {remedy}'}."
        )
