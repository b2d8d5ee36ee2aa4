"""The gin scope Features."""

from typing import Literal

from trainer.config.settings import Settings


class FeaturesSettings(Settings):
    layers: list[int] | None = None
    pooling: Literal["mean", "first", "last", "none"] | None = None

    may_change_on_resume = ("layers", "pooling")
