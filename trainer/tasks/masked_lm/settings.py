"""The gin scope MaskedLM."""

from typing import Literal

from trainer.config.settings import Rate, Settings


class MaskedLMSettings(Settings):
    mask_rate: Rate = 0.15
    sentence_objective: Literal["next_sentence", "sentence_order"] | None = None

    affect_encoding = ("sentence_objective",)
