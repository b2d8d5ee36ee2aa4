"""The gin scope Features."""

from dataclasses import dataclass
from typing import Literal

from trainer.config.settings import Settings


@dataclass(frozen=True)
class FeaturesSettings(Settings):
    layers: list[int] | None = None
    pooling: Literal["mean", "first", "last", "none"] | None = None

    may_change_on_resume = ("layers", "pooling")
