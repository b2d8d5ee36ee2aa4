"""Settings that a program gives as a dict, and suggestions for a name that is not a parameter."""

import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from more_itertools import always_iterable

from trainer.config import Config
from trainer.errors import UserError

Parameters = Sequence[str] | Mapping[str, Any]

# Names that users of other trainers try, and that are too far from ours to be guessed.
_IN_TRANSFORMERS = {
    "lr": "learning_rate",
    "r": "lora_rank",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "micro_batch_size",
    "gradient_checkpointing": "recompute",
    "metric_for_best_model": "best_metric",
    "max_grad_norm": "clip_norm",
    "logging_steps": "log_every",
    "eval_steps": "eval_every",
    "train_dataset": "train",
    "eval_dataset": "eval",
}


def _to_plain(value: Any) -> Any:
    """Paths and NumPy's values become those that gin would have given."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {_to_plain(key): _to_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def split_parameters(parameters: Parameters) -> tuple[list[str], dict[str, Any]]:
    """Returns gin bindings, and the values that a dict gives for our own parameters.

    Those need not be spelled in gin, so they may be a class or a function that gin does not know.
    """
    if not isinstance(parameters, Mapping):
        return list(always_iterable(parameters)), {}
    known = Config().parameters()
    scopes = {name.partition(".")[0] for name in known}
    values = _to_plain(parameters)
    for name in values:
        scope, _, bare = name.rpartition(".")
        if name not in known and (not scope or scope in scopes):
            raise UserError(f"There is no parameter {name}. {suggest_parameter(bare)}")
    others = [f"{name}={value!r}" for name, value in values.items() if name not in known]
    return others, {name: value for name, value in values.items() if name in known}


def suggest_parameter(name: str) -> str:
    """For a name without its scope."""
    every = list(Config().parameters())
    meant = _IN_TRANSFORMERS.get(name, name)
    close = difflib.get_close_matches(meant, [each.partition(".")[2] for each in every], 1, 0.7)
    if not close:
        return "docs/reference.md lists them all."
    return f"Did you mean {' or '.join(each for each in every if each.endswith(f'.{close[0]}'))}?"
