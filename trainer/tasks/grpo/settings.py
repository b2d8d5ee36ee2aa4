"""The gin scope GRPO."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from trainer.config.settings import LengthOrOff, NonNegative, Number, Settings

_GroupSize = Annotated[int, Field(description="a whole number from 2 to 65,536", ge=2, le=2**16)]


class GRPOSettings(Settings):
    rewards: list[str | Callable[..., Any]] | None = None
    reward_weights: list[Number] | None = None
    generations: _GroupSize = 8
    beta: NonNegative = 0.0
    answer_column: str = "answer"
    pattern: str | None = None
    target_length: LengthOrOff = 0

    affect_encoding = ("answer_column",)
