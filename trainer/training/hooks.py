"""What happens between steps, in the order in which it happens."""

import json
import logging
import math
from collections.abc import Callable

from trainer.engine.inference import Inference
from trainer.errors import Interrupted, TrainerError
from trainer.jobs.best_metric import Best, greater_is_better, value_of
from trainer.jobs.session import Session
from trainer.monitoring import console
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics_writer import Journal, Status, json_line
from trainer.tasks.base import Scores
from trainer.training.callback_list import Listeners
from trainer.training.loop import Hook, Moment
from trainer.training.requests import RequestPoll
from trainer.training.state import Position

logger = logging.getLogger("trainer")

MOST_SKIPS = 50


class BackgroundCheck(Hook):
    """Raises if a save or an upload has failed on its thread."""

    def __init__(self, check: Callable[[], None]) -> None:
        self.check = check

    def __call__(self, moment: Moment) -> None:
        self.check()


class Scoring(Hook):
    def __init__(self, session: Session, inference: Inference, meter: Meter, best: Best) -> None:
        self.settings = session.config.training
        self.period = self.settings.eval_every or session.feeder.order.steps_per_epoch
        self.greater_is_better = bool(greater_is_better(session.task))
        self.inference = inference
        self.meter = meter
        self.best = best
        self.latest: dict[int, Scores] = {}  # by its step

    def __call__(self, moment: Moment) -> None:
        if not self.is_due(moment):
            return
        with self.meter.paused():
            moment.scores = self.inference.evaluate()
        self.latest = {moment.step: moment.scores}
        if metric := self.settings.best_metric:
            value = value_of(metric, moment.scores.metrics)
            is_best = self.best.offer(value, moment.step, self.greater_is_better)
            moment.ends_early = self.best.is_out_of(self.settings.patience)
            moment.must_save = is_best or moment.ends_early


class Logging(Hook):
    def __init__(
        self,
        session: Session,
        meter: Meter,
        journal: Journal,
        status: Status,
        progress: console.Progress,
        listeners: Listeners,
    ) -> None:
        self.period = session.config.training.log_every
        self.session = session
        self.meter = meter
        self.journal = journal
        self.status = status
        self.progress = progress
        self.listeners = listeners

    def __call__(self, moment: Moment) -> None:
        if not (self.is_due(moment) or moment.scores):
            return
        step = moment.step
        epoch = step / self.session.feeder.order.steps_per_epoch
        line = self.meter.take_line(step, self.session.learning_rate(step), epoch)
        self.progress.show(line)
        if moment.scores:
            line |= {f"eval_{name}": value for name, value in console.flat(moment.scores.metrics).items()}
            console.show_scores(moment.scores.metrics, f"Step {step}", classes=False)
        self.journal.write(line)
        self.status.advance(step)
        self.listeners.tell("on_log", json.loads(json_line(line)))
        if moment.scores:
            self.listeners.tell("on_evaluation", step, moment.scores.metrics)


class StopAtOnce(Hook):
    """A lone worker has no peer to tell, so what a callback has just asked for holds for this step."""

    def __init__(self, poll: RequestPoll) -> None:
        self.poll = poll

    def __call__(self, moment: Moment) -> None:
        if self.poll.runtime.workers == 1 and self.poll.stop.is_set():
            moment.requests = moment.requests._replace(stop=True)


class Finishing(Hook):
    """Tells a callback's `finish` from a stop before the save, so that the checkpoint records it."""

    def __init__(self, session: Session, listeners: Listeners) -> None:
        self.session = session
        self.listeners = listeners

    def __call__(self, moment: Moment) -> None:
        if not moment.requests.stop or moment.is_last:
            return
        if not self.listeners.agree_to_finish(self.session.runtime):
            return
        if moment.step <= self.session.idle_steps:  # The request still stands after the next step.
            moment.requests = moment.requests._replace(stop=False)
            return
        moment.is_finished_by_callback = True
        moment.ends_early = True


class DivergenceCheck(Hook):
    """Ends a run whose steps are all skipped."""

    def __init__(self, meter: Meter, session: Session) -> None:
        self.meter = meter
        self.precision = session.runtime.precision
        self.idle_steps = session.idle_steps

    def __call__(self, moment: Moment) -> None:
        if moment.step % MOST_SKIPS == 0:  # however rarely the run logs
            self.meter.catch_up()
        learnt_nothing = False
        if moment.is_last or moment.ends_early:
            latest_skips = int(self.meter.latest().update.skipped_in_a_row)
            learnt_nothing = latest_skips >= max(moment.step - self.idle_steps, 1)
        skips = self.meter.longest_skip
        if skips >= MOST_SKIPS or learnt_nothing:
            raise TrainerError(self._explained(skips, moment.step))

    def _explained(self, skips: int, step: int) -> str:
        if all(map(math.isfinite, self.meter.latest().losses.values())):
            cause = "the loss is finite, so the backward pass overflows"
        else:
            cause = "the loss itself is not finite"
        remedies = "Lower Optimizer.learning_rate, check the model and labels"
        if self.precision == "float16":
            remedies += ', or use Hardware.precision="bfloat16" or "float32"'
        return (
            f"The gradients were not finite for {skips} steps running, up to step {step}: {cause}. "
            f"Those steps changed no weight, and earlier checkpoints are kept. {remedies}."
        )


class Saving(Hook):
    def __init__(
        self,
        period: int | None,
        save: Callable[[Position], None],
        meter: Meter,
        best: Best,
        poll: RequestPoll,
    ) -> None:
        self.period = period
        self.save = save
        self.meter = meter
        self.best = best
        self.poll = poll

    def __call__(self, moment: Moment) -> None:
        is_needed = moment.is_last or moment.requests.stop or moment.must_save
        if not (is_needed or moment.requests.save or self.is_due(moment)):
            return
        # Weights that give only NaN must not push the last good checkpoint out.
        is_diverging = self.meter.latest().update.skipped_in_a_row >= 2
        if is_diverging and not (is_needed or moment.scores):
            return
        with self.meter.paused():
            self.save(Position(moment.step, self.meter.window, self.best, moment.is_finished_by_callback))
        self.poll.note_save()


class Stopping(Hook):
    def __init__(self, session: Session) -> None:
        self.patience = session.config.training.patience

    def __call__(self, moment: Moment) -> None:
        if moment.is_finished_by_callback:
            logger.info("Stopping early at step %d, as a callback asked.", moment.step)
        elif moment.requests.stop and not moment.is_last:
            raise Interrupted(
                f"Stopped and saved at step {moment.step}. Run the same command again to resume."
            )
        elif moment.ends_early:
            logger.info("Stopping early: no better score in %d evaluations.", self.patience)
