"""The plain outer loop round the compiled step. Hooks do the scoring, logging, saving and stopping."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from trainer.engine.runner import Call, Queued
from trainer.engine.step import Requests
from trainer.jobs.session import Session
from trainer.monitoring.console import Progress
from trainer.monitoring.meter import Meter
from trainer.monitoring.profiling import Profiler
from trainer.tasks.base import Scores
from trainer.training.requests import RequestPoll


@dataclass
class Moment:
    """The run just after a step. A hook may fill in the last four for the hooks that follow it."""

    step: int
    is_last: bool
    requests: Requests  # the same on every worker
    scores: Scores | None = None
    must_save: bool = False
    ends_early: bool = False
    is_finished_by_callback: bool = False


class Hook:
    """Called after each call to the devices. A call always ends at a multiple of any hook's `period`."""

    period: int | None = None

    def is_due(self, moment: Moment) -> bool:
        return moment.is_last or (self.period is not None and moment.step % self.period == 0)

    def __call__(self, moment: Moment) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Loop:
    session: Session
    hooks: Sequence[Hook]
    poll: RequestPoll
    meter: Meter
    progress: Progress
    profiler: Profiler

    def run_after(self, step: int) -> int:
        """Returns the last step that was taken."""
        with contextlib.closing(self.session.calls(self._groups_after(step))) as calls:
            for feeds, call, waited in calls:
                step = feeds[-1].number
                with self.profiler.covering(feeds[0].number, step):
                    queued = self._start(call)
                self.meter.add(feeds, queued, waited)
                self.progress.advance(step)

                moment = Moment(step, step == self.session.total_steps, self.poll.agreed(queued))
                for hook in self.hooks:
                    hook(moment)
                if moment.ends_early:
                    break
        return step

    def _groups_after(self, done: int) -> Iterator[range]:
        """The steps of each call."""
        total = self.session.total_steps
        periods = [hook.period for hook in self.hooks if hook.period]
        while done < total:
            next_multiples = [done - done % period + period for period in periods]
            end = min(total, done + self.session.plan.steps_per_call, *next_multiples)
            yield range(done + 1, end + 1)
            done = end

    def _start(self, call: Call) -> Queued:
        try:
            return self.session.runner(call, self.poll.own())
        except tf.errors.InternalError:
            # A pod's calls are queued. When one fails, only its own results hold the cause.
            self.meter.catch_up()
            raise
