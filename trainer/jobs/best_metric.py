"""The best evaluation so far, for keeping its checkpoint and for stopping early."""

import math
from dataclasses import dataclass
from typing import Any

from trainer.errors import UserError, suggestion
from trainer.reports.rendering import flat_scores
from trainer.tasks.base import Task


@dataclass
class Best:
    step: int | None = None
    value: float | None = None
    evaluations_since: int = 0

    def update(self, value: float, step: int, greater_is_better: bool) -> bool:
        """Records an evaluation, and returns whether it is the new best."""
        sign = 1 if greater_is_better else -1
        improved = math.isfinite(value) and (self.value is None or sign * value > sign * self.value)
        self.evaluations_since = 0 if improved else self.evaluations_since + 1
        if improved:
            self.step = step
            self.value = value
        return improved

    def has_run_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.evaluations_since >= patience


def greater_is_better(task: Task) -> bool | None:
    """For Training.best_metric. None if neither the settings nor the task say."""
    training = task.config.training
    if training.greater_is_better is not None or not training.best_metric:
        return training.greater_is_better
    return task.greater_is_better(training.best_metric)


def require_direction(task: Task) -> bool:
    direction = greater_is_better(task)
    if direction is None:
        raise UserError(
            f"Training.best_metric is {task.config.training.best_metric!r}, and its name does not say "
            "whether more is better. Set Training.greater_is_better to True or False."
        )
    return direction


def get_metric(metric: str, metrics: dict[str, Any]) -> float:
    numbers = flat_scores(metrics)
    if metric not in numbers:
        raise UserError(
            f"Training.best_metric is {metric!r}, which is not scored. {suggestion(metric, numbers)}"
        )
    return numbers[metric]
