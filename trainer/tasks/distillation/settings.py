"""The gin scope Distillation."""

from typing import Any

from trainer.config.settings import Positive, Settings, Share


class DistillationSettings(Settings):
    teacher: str | None = None
    teacher_revision: str | None = None
    weight: Share = 0.5
    temperature: Positive = 2.0

    name_models = ("teacher",)
    is_training_only = True

    def opens_models(self, task: Any, mode: str) -> bool:
        return mode not in ("eval", "predict")
