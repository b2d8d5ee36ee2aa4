"""What is logged and reported about a set of completions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.data.formats.chat import Message, write_turns
from trainer.tasks.grpo.rewards import Completion, Rewards

_SAMPLES = 16


def summarise(rewards: Rewards, completions: Sequence[Completion], values: np.ndarray) -> dict[str, float]:
    """A reward that gave only None has no entry, so that it does not count as 0 in a mean over steps."""
    totals = rewards.total(values)
    totals = totals[~np.isnan(totals)]
    metrics = {}
    if len(totals):
        metrics = {"reward": totals.mean(), "reward_std": totals.std(ddof=1) if len(totals) > 1 else 0}
    for name, column in zip(rewards.names, values.T, strict=True):
        if not np.isnan(column).all():
            metrics[f"rewards/{name}"] = np.nanmean(column)
    metrics["completion_length"] = np.mean([len(each.ids) for each in completions])
    metrics["truncated_share"] = np.mean([each.is_truncated for each in completions])
    return {name: float(value) for name, value in metrics.items()} | rewards.pop_logged_metrics()


def share_of_equal_groups(advantages: np.ndarray, group_size: int) -> float:
    """A group whose rewards are all equal teaches nothing."""
    return float(np.isclose(advantages.reshape(-1, group_size), 0).all(1).mean())


def _prompt_text(prompt: str | list[Message]) -> str:
    return prompt if isinstance(prompt, str) else write_turns(prompt)


def choose_samples(completions: Sequence[Completion], totals: np.ndarray) -> list[dict[str, Any]]:
    """Completions from the highest reward to the lowest, at even steps in rank."""
    ranked = np.argsort(-totals, kind="stable")
    places = np.unique(np.linspace(0, len(ranked) - 1, _SAMPLES).round().astype(int))
    return [
        {
            "prompt": _prompt_text(completions[index].row.prompt),
            "completion": completions[index].text,
            "reward": None if np.isnan(totals[index]) else float(totals[index]),
        }
        for index in ranked[places]
    ]
