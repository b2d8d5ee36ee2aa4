"""The gin scope Classification."""

from typing import Literal

from trainer.config.settings import NonNegative, Rate, Settings


class ClassificationSettings(Settings):
    problem: Literal["auto", "single_label", "multi_label", "regression", "binary"] = "auto"
    label_separator: str | None = None
    class_names: bool = True
    class_weights: Literal["balanced"] | dict[str, NonNegative] | None = None
    label_smoothing: Rate = 0.0
    threshold: Rate | None = None

    affect_encoding = ("label_separator",)
    affect_predictions = ("threshold",)
    may_change_on_resume = ("threshold",)
