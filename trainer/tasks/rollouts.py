"""What the engine asks of a task that trains on text which the model itself writes, as GRPO does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.data.examples import Examples
from trainer.runtime.host_collectives import HostCollectives

ROLLOUT_SPLIT = "rollout"  # the training data, as the prompts that a step samples from
RewardModelCall = Callable[[list[dict[str, Any]]], list[float]]  # from prompts with completions to scores


@dataclass(frozen=True)
class TrainerProgress:
    """The part of transformers' `TrainerState` that reward functions read."""

    global_step: int = 0  # the steps that have been taken
    max_steps: int = 0


class ScoredRollouts(NamedTuple):
    examples: Examples  # to train on
    metrics: dict[str, float]
    samples: list[dict[str, Any]]  # some completions with their rewards, for the report


class Rollouts:
    """The token cache then holds prompts. A step's examples exist only once the step before it has ended."""

    progress = TrainerProgress()  # The session keeps it up to date.

    @property
    def group_size(self) -> int:
        """How many examples each prompt gives."""
        return 1

    @property
    def max_rollout_tokens(self) -> int:
        return 0

    def copy_prompts(self, prompts: Examples, step: int) -> Examples:
        """The prompts to sample from, with one copy for each completion."""
        raise NotImplementedError

    def placeholder_examples(self, copies: Examples, step: int) -> Examples:
        """Examples of plausible sizes that need no model, from which the layout is chosen and checked."""
        raise NotImplementedError

    def score_rollouts(
        self, prompts: Examples, sampled: Examples, progress: TrainerProgress
    ) -> ScoredRollouts:
        """`sampled` holds the copies, with the field `examples/generated`. Every worker must call it."""
        raise NotImplementedError

    def reward_models(self) -> list[str]:
        """The checkpoints that the job must put on the devices, and pass to `connect_rewards`."""
        return []

    @property
    def wraps_prompts_as_chat(self) -> bool:
        """Whether the model gets a prompt that is a text as a user's message."""
        return False

    def connect_rewards(self, hosts: HostCollectives, models: dict[str, RewardModelCall]) -> None:
        pass

    def describe_rewards(self) -> str:
        return ""
