"""--mode=find_lr: the learning rate range test. It raises the rate at each step and watches the loss."""

import contextlib
import logging
import math
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.errors import TrainerError, UserError
from trainer.jobs import summary
from trainer.jobs.job import training_job
from trainer.jobs.session import Session
from trainer.monitoring import console
from trainer.outputs.workspace import workspace
from trainer.reports.charts import rate_report
from trainer.tasks.base import total_loss
from trainer.tasks.rollouts import Rollouts
from trainer.training.revisions import pin_revisions

logger = logging.getLogger("trainer")

STEPS = 100
LOWEST = 1e-7
HIGHEST = 1.0
SMOOTHING = 0.9
DIVERGED = 4  # times the lowest loss


def smooth_losses(losses: list[float]) -> list[float]:
    """An exponential moving average with bias correction."""
    weights = SMOOTHING ** np.arange(len(losses))
    return (np.convolve(losses, weights)[: len(losses)] / np.cumsum(weights)).tolist()


def suggest_rate(rates: list[float], losses: list[float]) -> float:
    """A tenth of the rate at the lowest smoothed loss, where training is already close to unstable."""
    skipped = len(losses) // 10  # the first averages rest on too few batches
    return rates[skipped + int(np.argmin(losses[skipped:]))] / 10


def _has_diverged(losses: list[float]) -> bool:
    if len(losses) <= STEPS // 4:
        return False
    curve = smooth_losses(losses)
    return curve[-1] > DIVERGED * min(curve[STEPS // 10 :])


def _sweep_rates(session: Session) -> tuple[list[float], list[float]]:
    rates = np.geomspace(LOWEST, HIGHEST, STEPS).tolist()
    losses: list[float] = []
    one_by_one = (range(step, step + 1) for step in range(1, STEPS + 1))
    calls = session.calls(one_by_one, rate_at=lambda step: rates[step - 1])
    with contextlib.closing(calls), console.Progress("Trying rates", 0, STEPS) as progress:
        for prepared in calls:
            (metrics,) = session.runner(prepared.call).read_metrics()
            loss = total_loss(metrics.losses)
            if not math.isfinite(loss):
                break
            losses.append(loss)
            progress.count(len(losses), STEPS)
            if _has_diverged(losses):
                break
    if not losses:
        raise TrainerError("The loss is not finite even before training. Check the model and the labels.")
    return rates[: len(losses)], smooth_losses(losses)


def run(config: Config) -> dict[str, Any]:
    with workspace(config, "find_lr") as space:
        pinned = pin_revisions(space, "find_lr")
        with space.sharing_user_errors():
            job, train, _ = training_job(pinned)
            if isinstance(job.task, Rollouts):
                raise UserError(
                    f"The loss of {job.task.name} does not fall as the model learns, so it cannot show a "
                    "learning rate. Compare the reward of a few short runs instead."
                )
        session = Session(job, space.runtime, train)
        console.show_summary(
            summary.describe_training(session) | {"Steps": f"up to {STEPS}, from rate {LOWEST:g} up"}
        )
        rates, losses = session.retry_on_oom(lambda _: _sweep_rates(session))
        rate = suggest_rate(rates, losses)
        result = {"learning_rate": rate, "rates": rates, "losses": losses}
        space.write("find_lr.json", result)
        space.write("find_lr.svg", rate_report(rates, losses, rate))
        logger.info(
            "Suggested: Optimizer.learning_rate=%.1e. The plot is %s", rate, space.path("find_lr.svg")
        )
        return result
