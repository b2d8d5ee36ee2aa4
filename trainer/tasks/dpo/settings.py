"""The gin scope Preference."""

from typing import Any

from trainer.config.settings import Positive, Settings


class PreferenceSettings(Settings):
    beta: Positive = 0.1
    reference: str | None = None
    reference_revision: str | None = None
    disable_dropout: bool = True

    name_models = ("reference",)

    def opens_models(self, task: Any, mode: str) -> bool:
        return task == "preference" and mode != "predict"
