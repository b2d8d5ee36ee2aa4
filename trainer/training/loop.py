"""The outer loop around the compiled step. Hooks do the evaluation, logging, saving and stopping."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import tensorflow as tf

from trainer.engine.runner import Queued
from trainer.engine.step import Requests
from trainer.errors import RewardError
from trainer.jobs.best_metric import Best
from trainer.jobs.session import Prepared, Session
from trainer.monitoring.meter import Meter, Window
from trainer.monitoring.profiling import Profiler
from trainer.runtime.devices import Runtime
from trainer.tasks.base import Scores


@dataclass(frozen=True)
class TrainerState:
    """How far a run has come. A checkpoint stores this beside the tensors."""

    step: int = 0
    window: Window = field(default_factory=Window)  # the metrics of the steps since the last logged line
    best: Best = field(default_factory=Best)
    finished: bool = False  # whether a callback has ended the run here

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"window": self.window.to_json(), "best": asdict(self.best)}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "TrainerState":
        return cls(
            record["step"], Window.from_json(record["window"]), Best(**record["best"]), record["finished"]
        )


class RequestPoll:
    """Makes all workers stop or save after the same step.

    A signal or a callback asks to stop, and the chief's clock asks to save. Each worker's requests are
    all-reduced with the step's metrics, so agreeing on them costs no collective of its own.
    """

    def __init__(self, runtime: Runtime, stop: threading.Event, save_every_minutes: float | None) -> None:
        self.runtime = runtime
        self.stop = stop
        self.save_every_seconds = 60 * (save_every_minutes or math.inf)
        self._saved_at = time.monotonic()
        self._in_flight: Queued | None = None
        self._saved_since_in_flight = False

    def local_requests(self) -> Requests:
        is_due = time.monotonic() - self._saved_at >= self.save_every_seconds
        return Requests(stop=self.stop.is_set(), save=self.runtime.is_chief and is_due)

    def agreed_requests(self, queued: Queued) -> Requests:
        """What all workers will do after the call that has just been queued."""
        if self.runtime.workers == 1:
            return self.local_requests()
        # Read the previous call's results. Waiting for this call's would leave the devices idle.
        summed = self._in_flight.read_metrics()[-1].requests if self._in_flight else Requests()
        agreed = Requests(stop=bool(summed.stop), save=bool(summed.save) and not self._saved_since_in_flight)
        self._in_flight = queued
        self._saved_since_in_flight = False
        return agreed

    def note_save(self) -> None:
        self._saved_at = time.monotonic()
        self._saved_since_in_flight = True


@dataclass
class HookContext:
    """The run just after a step. A hook fills in the fields with defaults, for the hooks after it."""

    session: Session
    meter: Meter
    step: int
    requests: Requests  # the same on every worker
    scores: Scores | None = None  # set if this step was evaluated
    line: dict[str, Any] | None = None  # set if this step was logged to metrics.jsonl
    must_save: bool = False
    ends_early: bool = False
    is_finished_by_callback: bool = False

    @property
    def is_last(self) -> bool:
        return self.step == self.session.total_steps


class Hook:
    """Code that runs between steps, on every worker. Users' callbacks run through one, `CallbackList`.

    One call to the devices may take several steps, but it always ends at a multiple of any hook's `period`.
    """

    period: int | None = None

    def is_due(self, context: HookContext) -> bool:
        return context.is_last or (self.period is not None and context.step % self.period == 0)

    def after_step(self, context: HookContext) -> None:
        raise NotImplementedError

    def on_reward_error(self, context: HookContext) -> None:
        """The run is about to end on every worker, with the state that it had after `context.step`."""


def run_loop(
    session: Session, step: int, hooks: Sequence[Hook], poll: RequestPoll, meter: Meter, profiler: Profiler
) -> int:
    """Takes the steps after `step`, and returns the last that was taken."""
    context = None
    try:
        with contextlib.closing(session.calls(_group_steps(session, step, hooks))) as calls:
            for prepared in calls:
                context = _run_call(session, prepared, poll, meter, profiler)
                for hook in hooks:
                    hook.after_step(context)
                if context.ends_early:
                    break
    except RewardError:
        if context:
            for hook in hooks:
                hook.on_reward_error(context)
        raise
    return context.step if context else step


def _run_call(
    session: Session, prepared: Prepared, poll: RequestPoll, meter: Meter, profiler: Profiler
) -> HookContext:
    batches, call, waited = prepared
    step = batches[-1].number
    with profiler.trace_steps(batches[0].number, step):
        try:
            queued = session.runner(call, poll.local_requests())
        except tf.errors.InternalError:
            # A pod's calls are queued, so an earlier one may have failed. Its results hold the cause.
            meter.synchronize()
            raise
    meter.add(batches, queued, waited)
    return HookContext(session, meter, step, poll.agreed_requests(queued))


def _group_steps(session: Session, done: int, hooks: Sequence[Hook]) -> Iterator[range]:
    """Yields the steps of each call to the devices."""
    periods = [hook.period for hook in hooks if hook.period]
    while done < session.total_steps:
        next_multiples = [done - done % period + period for period in periods]
        end = min(session.total_steps, done + session.plan.steps_per_call, *next_multiples)
        yield range(done + 1, end + 1)
        done = end
