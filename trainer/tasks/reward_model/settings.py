"""The gin scope RewardModel."""

from trainer.config.settings import NonNegative, Settings


class RewardModelSettings(Settings):
    center_rewards_coefficient: NonNegative = 0.0
    disable_dropout: bool = True
