"""The loop and its hooks, put together for one run."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.jobs.best_metric import Best
from trainer.jobs.session import Session
from trainer.monitoring.console import Progress
from trainer.monitoring.meter import Meter, peak_flops
from trainer.monitoring.metrics_writer import Journal, Status
from trainer.monitoring.profiling import Profiler
from trainer.planning.flops import FlopCounter
from trainer.tasks.base import Scores
from trainer.training.callback_list import Listeners
from trainer.training.hooks import (
    BackgroundCheck,
    DivergenceCheck,
    Finishing,
    Logging,
    Saving,
    Scoring,
    StopAtOnce,
    Stopping,
)
from trainer.training.loop import Hook, Loop
from trainer.training.requests import RequestPoll
from trainer.training.state import Position


@dataclass(frozen=True)
class Surroundings:
    """What the command that owns the output folder provides."""

    save: Callable[[Position], None]
    check: Callable[[], None]  # raises if something failed in the background
    status: Status
    stop: threading.Event
    listeners: Listeners


@dataclass(frozen=True)
class Trained:
    last_step: int
    best: Best
    scores: dict[int, Scores]  # the latest evaluation, by its step
    lines: list[dict[str, Any]]  # of metrics.jsonl


def train(session: Session, start: Position, surroundings: Surroundings) -> Trained:
    config = session.config
    status = surroundings.status
    journal = Journal(status.folder, start.step)
    if start.finished or start.best.is_out_of(config.training.patience):
        return Trained(start.step, start.best, {}, journal.lines())

    meter = Meter(FlopCounter(session.model), peak_flops(session.runtime), start.window)
    poll = RequestPoll(session.runtime, surroundings.stop, config.checkpoints.every_minutes)
    progress = Progress("Training", start.step, session.total_steps)
    scoring = Scoring(session, session.inference, meter, start.best) if session.inference else None
    hooks: list[Hook | None] = [
        BackgroundCheck(surroundings.check),
        scoring,
        Logging(session, meter, journal, status, progress, surroundings.listeners),
        StopAtOnce(poll),
        Finishing(session, surroundings.listeners),
        DivergenceCheck(meter, session),
        Saving(config.checkpoints.every_steps, surroundings.save, meter, start.best, poll),
        Stopping(session),
    ]
    with progress, Profiler(config.run.profile_steps, status.folder) as profiler:
        loop = Loop(session, [hook for hook in hooks if hook], poll, meter, progress, profiler)
        last_step = loop.run_after(start.step)
    return Trained(last_step, start.best, scoring.latest if scoring else {}, journal.lines())
