"""Calls the reward functions and reward models, checks what they return, and gives it to every worker."""

import asyncio
import copy
import inspect
import math
import traceback
from collections import Counter
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from trainer.data.readers.cells import short_repr
from trainer.errors import RewardError, UserError, suggestion
from trainer.runtime.host_collectives import HostCollectives
from trainer.tasks.grpo.records import Row
from trainer.tasks.grpo.reward_functions import SHIPPED, RewardFunction, ShippedRewards
from trainer.tasks.grpo.settings import GRPOSettings
from trainer.tasks.rollouts import RewardModelCall, TrainerProgress

_LARGEST_REWARD = float(np.finfo(np.float32).max)


class Completion(NamedTuple):
    row: Row
    ids: list[int]
    text: str
    is_truncated: bool

    @property
    def in_prompts_form(self) -> str | list[dict[str, str]]:
        return (
            self.text if isinstance(self.row.prompt, str) else [{"role": "assistant", "content": self.text}]
        )

    def as_record(self) -> dict[str, Any]:
        """The row that a reward model scores."""
        return {"prompt": self.row.prompt, "completion": self.in_prompts_form}


def _list_arguments(completions: Sequence[Completion], progress: TrainerProgress) -> dict[str, Any]:
    """Each function gets its own copy, since it may change what it is given."""
    names = dict.fromkeys(name for each in completions for name in each.row.columns)
    arguments: dict[str, Any] = {
        name: [each.row.columns.get(name) for each in completions] for name in names
    } | {
        "prompts": [each.row.prompt for each in completions],
        "completions": [each.in_prompts_form for each in completions],
        "completion_ids": [each.ids for each in completions],
    }
    copies = {name: list(map(copy.deepcopy, values)) for name, values in arguments.items()}
    return copies | {"trainer_state": progress}


def _accepted_by(function: RewardFunction, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _wait_for(result: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await result

    with ThreadPoolExecutor(1) as pool:  # In a notebook, this thread runs an event loop already.
        return pool.submit(asyncio.run, wait()).result()


@dataclass(frozen=True)
class _Function:
    name: str
    function: RewardFunction
    logged: dict[str, list[float]]  # what it passes to `log_metric`, by name

    def _call(self, completions: Sequence[Completion], progress: TrainerProgress) -> Any:
        def log_metric(name: str, value: float) -> None:
            self.logged.setdefault(str(name), []).append(float(value))

        loggers = {"log_metric": log_metric, "log_extra": lambda column, values: None}
        result = self.function(
            **_accepted_by(self.function, _list_arguments(completions, progress) | loggers)
        )
        return _wait_for(result) if inspect.isawaitable(result) else result

    def _locate_failure(self, completions: Sequence[Completion], progress: TrainerProgress) -> str:
        """A function takes a whole batch, so only single calls can show which row it fails on."""
        for completion in completions:
            try:
                self._call([completion], progress)
            except (Exception, SystemExit):
                return f"for {completion.row.where}, with the completion {short_repr(completion.text)}"
        return f"for the batch that starts with {completions[0].row.where}"

    def _check_value(self, value: Any, completion: Completion) -> float:
        if value is None:
            return math.nan
        number = value.tolist() if hasattr(value, "tolist") else value
        if not (isinstance(number, Real) and abs(float(number)) <= _LARGEST_REWARD):
            raise RewardError(
                f"The reward {self.name} gave {short_repr(value)} for {completion.row.where}. "
                "It must give a finite number, or None where it does not apply."
            )
        return float(number)

    def score(self, completions: Sequence[Completion], progress: TrainerProgress) -> list[float]:
        """NaN stands for None."""
        try:
            result = self._call(completions, progress)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise RewardError(
                f"The reward {self.name} raised {type(error).__name__} "
                f"{self._locate_failure(completions, progress)}: {error} "
                f"({frame.filename} line {frame.lineno})"
            ) from error
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(completions):
            given = f"{len(values)} values" if isinstance(values, list | tuple) else short_repr(values)
            raise RewardError(
                f"The reward {self.name} gave {given} for the {len(completions)} completions that start with "
                f"{completions[0].row.where}. It must give a list, with a value for each."
            )
        return list(map(self._check_value, values, completions))


def _score_with_model(model: RewardModelCall, completions: Sequence[Completion]) -> np.ndarray:
    """A mixture may give both texts and conversations, which no one table can hold."""
    scores = np.zeros(len(completions))
    is_text = np.array([isinstance(each.row.prompt, str) for each in completions])
    for indices in filter(len, map(np.flatnonzero, (is_text, ~is_text))):
        scores[indices] = model([completions[index].as_record() for index in indices.tolist()])
    return scores


def _name_of(reward: str | RewardFunction) -> str:
    if not isinstance(reward, str):
        return getattr(reward, "__name__", type(reward).__name__).strip("<>")
    path = PurePosixPath(reward)
    return path.parent.name if path.name == "model" and path.parent.name else path.name


def _number_repeats(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return numbered


def reward_model_names(options: GRPOSettings) -> list[str]:
    return [each for each in options.rewards or () if isinstance(each, str) and each not in SHIPPED]


class Rewards:
    """A job's rewards. `connect` must be called before they score anything."""

    def __init__(self, options: GRPOSettings, max_new_tokens: int) -> None:
        if not options.rewards:
            raise UserError(
                f"GRPO.rewards is not set. List your own functions, a reward model, or some of: "
                f"{', '.join(SHIPPED)}."
            )
        self._rewards = options.rewards
        self.weights = np.array(options.reward_weights or [1.0] * len(options.rewards))
        if len(self.weights) != len(options.rewards):
            raise UserError(
                f"GRPO.reward_weights has {len(self.weights)} entries, for {len(options.rewards)} rewards."
            )
        self._logged: dict[str, list[float]] = {}
        self.names = _number_repeats(list(map(_name_of, options.rewards)))
        self.shipped = ShippedRewards(options, max_new_tokens)
        self.model_names = reward_model_names(options)
        if unknown := next((name for name in self.model_names if "/" not in name), None):
            raise UserError(
                f"GRPO.rewards has {unknown!r}, which is no reward. {suggestion(unknown, SHIPPED)} Write a "
                f'function as @{unknown}, without quotes, and a reward model\'s folder as "./{unknown}".'
            )

    def connect(self, hosts: HostCollectives, models: dict[str, RewardModelCall]) -> None:
        self._hosts = replace(hosts, has_timeout=False)  # The chief's functions may take however long.
        self._models = models

    def pop_logged_metrics(self) -> dict[str, float]:
        """The mean of what the functions have passed to `log_metric` since the last call."""
        means = {f"logged/{name}": float(np.mean(values)) for name, values in self._logged.items()}
        self._logged = {}
        return means

    def _call_functions(self, completions: Sequence[Completion], progress: TrainerProgress) -> dict[str, Any]:
        """Only the chief calls them, since a function need not give the same value twice."""
        values = {}
        failure = None
        try:
            for name, reward in zip(self.names, self._rewards, strict=True):
                if self._hosts.rank == 0 and reward not in self.model_names:
                    function = getattr(self.shipped, reward) if isinstance(reward, str) else reward
                    values[name] = _Function(name, function, self._logged).score(completions, progress)
        except RewardError as error:
            failure = error
        values, self._logged, message = self._hosts.broadcast(
            [values, self._logged, failure and str(failure)]
        )
        if message:
            raise failure or RewardError(message)
        return values

    def score(self, completions: Sequence[Completion], progress: TrainerProgress) -> np.ndarray:
        """[completions, rewards], with NaN where a function gave None. Every worker must call it."""
        values = self._call_functions(completions, progress)
        for name, reward in zip(self.names, self._rewards, strict=True):
            if isinstance(reward, str) and reward in self._models:
                values[name] = _score_with_model(self._models[reward], completions)
        return np.array([values[name] for name in self.names], np.float64).T

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each completion's weighted sum. It is NaN if no function applied."""
        return np.where(np.isnan(values).all(1), np.nan, np.nansum(values * self.weights, 1))
