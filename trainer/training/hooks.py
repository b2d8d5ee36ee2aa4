"""The hooks that run between steps. `Trainer._run_loop` puts them in order."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from trainer.errors import Interrupted, TrainerError
from trainer.jobs.best_metric import Best, get_metric, greater_is_better
from trainer.jobs.session import Session
from trainer.monitoring import console
from trainer.monitoring.metrics_writer import MetricsWriter, Status
from trainer.reports.rendering import flat_scores
from trainer.tasks.base import Scores
from trainer.training.loop import Hook, HookContext, RequestPoll, TrainerState

logger = logging.getLogger("trainer")

MAX_SKIPPED_STEPS = 50


@dataclass
class ProgressHook(Hook):
    """Advances the progress bar, and raises if a save or an upload has failed on its thread."""

    progress: console.Progress
    check_background: Callable[[], None]

    def after_step(self, context: HookContext) -> None:
        self.progress.advance(context.step)
        self.check_background()


class EvaluationHook(Hook):
    """Evaluates, keeps track of the best score, and asks for early stopping."""

    def __init__(self, session: Session, best: Best) -> None:
        self.settings = session.config.training
        self.period = self.settings.eval_every or session.loader.order.steps_per_epoch
        self.greater_is_better = bool(greater_is_better(session.task))
        self.best = best
        self.latest: dict[int, Scores] = {}  # the latest evaluation, by its step

    def after_step(self, context: HookContext) -> None:
        if not self.is_due(context):
            return
        assert context.session.inference
        with context.meter.paused():
            context.scores = context.session.inference.evaluate()
        self.latest = {context.step: context.scores}
        if metric := self.settings.best_metric:
            value = get_metric(metric, context.scores.metrics)
            is_best = self.best.update(value, context.step, self.greater_is_better)
            context.ends_early = self.best.has_run_out_of(self.settings.patience)
            context.must_save = is_best or context.ends_early


@dataclass
class LoggingHook(Hook):
    """Writes a line of metrics to the console, metrics.jsonl and TensorBoard."""

    writer: MetricsWriter
    status: Status
    progress: console.Progress
    period: int | None

    def after_step(self, context: HookContext) -> None:
        if not (self.is_due(context) or context.scores):
            return
        step = context.step
        epoch = step / context.session.loader.order.steps_per_epoch
        line = context.meter.take_line(step, context.session.learning_rate(step), epoch)
        self.progress.show(line)
        if context.scores:
            line |= {f"eval_{name}": value for name, value in flat_scores(context.scores.metrics).items()}
            console.show_scores(context.scores.metrics, f"Step {step}", classes=False)
        self.writer.write(line)
        self.status.advance(step)
        context.line = line


class DivergenceHook(Hook):
    """Ends a run whose steps are all skipped because their gradients are not finite."""

    def after_step(self, context: HookContext) -> None:
        if context.step % MAX_SKIPPED_STEPS == 0:  # The metrics are otherwise read only when the run logs.
            context.meter.synchronize()
        skipped_every_step = False
        if context.is_last or context.ends_early:
            latest_skips = int(context.meter.latest().update.skipped_in_a_row)
            skipped_every_step = latest_skips >= max(context.step - context.session.idle_steps, 1)
        skips = context.meter.longest_skip
        if skips >= MAX_SKIPPED_STEPS or skipped_every_step:
            raise TrainerError(self._explain_divergence(context, skips))

    def _explain_divergence(self, context: HookContext, skips: int) -> str:
        if all(map(math.isfinite, context.meter.latest().losses.values())):
            cause = "the loss is finite, so the backward pass overflows"
        else:
            cause = "the loss itself is not finite"
        remedies = "Lower Optimizer.learning_rate, check the model and labels"
        if context.session.runtime.precision == "float16":
            remedies += ', or use Hardware.precision="bfloat16" or "float32"'
        return (
            f"The gradients were not finite for {skips} steps running, up to step {context.step}: {cause}. "
            f"Those steps changed no weight, and earlier checkpoints are kept. {remedies}."
        )


@dataclass
class CheckpointHook(Hook):
    """Decides when a checkpoint is saved."""

    save_checkpoint: Callable[[Session, TrainerState], None]
    best: Best
    poll: RequestPoll
    period: int | None
    _saved_step: int | None = None

    def after_step(self, context: HookContext) -> None:
        is_needed = context.is_last or context.requests.stop or context.must_save
        if not (is_needed or context.requests.save or self.is_due(context)):
            return
        # Weights that give only NaN must not push the last good checkpoint out.
        is_diverging = context.meter.latest().update.skipped_in_a_row >= 2
        if is_diverging and not (is_needed or context.scores):
            return
        with context.meter.paused():
            state = TrainerState(
                context.step, context.meter.window, self.best, context.is_finished_by_callback
            )
            self.save_checkpoint(context.session, state)
        self.poll.note_save()
        self._saved_step = context.step

    def on_reward_error(self, context: HookContext) -> None:
        if self._saved_step != context.step:
            context.must_save = True
            self.after_step(context)
        logger.info("Saved at step %d. Mend the reward, and run the same command again.", context.step)


class StopHook(Hook):
    """Acts on a request to stop, once the checkpoint is on its way."""

    def after_step(self, context: HookContext) -> None:
        if context.is_finished_by_callback:
            logger.info("Stopping early at step %d, as a callback asked.", context.step)
        elif context.requests.stop and not context.is_last:
            raise Interrupted(
                f"Stopped and saved at step {context.step}. Run the same command again to resume."
            )
        elif context.ends_early:
            patience = context.session.config.training.patience
            logger.info("Stopping early: no better score in %d evaluations.", patience)
