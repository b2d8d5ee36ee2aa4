"""`trainer.run` and `trainer.load`. The modes import TensorFlow, so each is loaded only when it is run."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trainer.callbacks import Callback
from trainer.commands.terminal import logging_to_notebook
from trainer.config import Config
from trainer.config.gin_state import restoring_bindings
from trainer.config.loading import list_bound_parameters, load_config
from trainer.data.readers import in_memory
from trainer.errors import UserError, suggestion
from trainer.migrations.configs import find_misplaced_run, refuse_renamed_methods
from trainer.runtime import environment
from trainer.tracing.python_stack import call_in_large_chunk

if TYPE_CHECKING:
    from trainer.api.predictor import Predictor

logger = logging.getLogger("trainer")

MODES = ("train", "eval", "predict", "export", "plan", "find_lr", "check")  # These run a model.
COMPARE = "compare"
_ROLES = ("train", "eval", "predict")
_MODULES = {"eval": "evaluate"}
# XLA would compile for every new shape of input, and a call to `predict` must not wait for other hosts.
_PREDICTOR_DEFAULTS = ("Hardware.strategy='one_device'", "Hardware.xla=False")


def _expand_user(config: Config) -> Config:
    """No shell expands a ~ in Run.output_dir, since it stands inside gin's quotes."""
    written = config.run.output_dir or ""
    folder = os.path.expanduser(written)
    if folder == written:
        return config
    return config.with_parameters({"Run.output_dir": find_misplaced_run(written, folder) or folder})


def _check_required(config: Config, mode: str) -> None:
    if config.model.adapter and not config.model.name:
        raise UserError("Model.adapter needs its base model. Set Model.name too.")
    config.required("Model.name")
    if mode != "plan":
        config.required("Run.output_dir")
    if config.data.mixture and (config.data.train or config.data.train_target):
        raise UserError("Data.mixture names the training data. Set Data.train and Data.train_target to None.")


@contextlib.contextmanager
def _with_data(config: Config, data: Mapping[str, Any]) -> Iterator[Config]:
    """Yields a config in which the rows of `data` take the place of the files that it named."""
    mixture = config.data.mixture or {}
    keys = [*_ROLES, *mixture]
    if not isinstance(data, Mapping):
        raise UserError('data must be a dict, as in data={"train": records}.')
    paths = {}
    tables = {}
    for key, held in data.items():
        if key not in keys:
            raise UserError(f"data has the key {key!r}, which is not known. {suggestion(str(key), keys)}")
        if isinstance(held, str | os.PathLike):
            paths[key] = os.fspath(held)
        elif held is not None:
            paths[key] = f'data["{key}"]'
            tables[paths[key]] = in_memory.rows_of(held, paths[key], config.data.text_column)
    changes: dict[str, Any] = {role: paths[role] for role in _ROLES if role in paths}
    changes |= {f"{role}_target": None for role in ("train", "eval") if paths.get(role) in tables}
    if "train" in paths:
        changes["mixture"] = None
    elif mixture:
        changes["mixture"] = {paths.get(source, source): weight for source, weight in mixture.items()}
    with in_memory.as_files(tables):
        yield dataclasses.replace(config, data=dataclasses.replace(config.data, **changes))


def _with_name(reward: Any) -> Any:
    """A run records each reward's name. A partial or an object has only an address, which would change."""
    if not callable(reward) or hasattr(reward, "__name__"):
        return reward
    named = functools.partial(reward)
    vars(named)["__name__"] = getattr(named.func, "__name__", type(named.func).__name__)
    return named


def _run_model(config: Config, mode: str, callbacks: Sequence[Callback]) -> dict[str, Any]:
    _check_required(config, mode)
    refuse_renamed_methods(config.run.task)
    environment.prepare(config.hardware)
    command = importlib.import_module(f"trainer.commands.{_MODULES.get(mode, mode)}")
    return command.run(config, callbacks) if mode == "train" else command.run(config)


def run(
    config: Config,
    mode: str = "train",
    data: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] | None = None,
    rewards: Sequence[str | Callable[..., Any]] | None = None,
) -> dict[str, Any]:
    """Runs a job and returns its result: the scores for train and eval, the plan for plan, and so on.

    `data` has rows in memory under "train", "eval" or "predict", in the place of the config's files.
    `rewards` takes the place of GRPO.rewards.
    """
    if mode not in (*MODES, COMPARE):
        raise UserError(f"--mode is {mode!r}, which is no mode. {suggestion(mode, [*MODES, COMPARE])}")
    with logging_to_notebook():
        if callbacks and mode != "train":
            logger.warning("Only training has events, so the callbacks are not called.")
        config = _expand_user(config)
        if rewards is not None:
            listed = [rewards] if callable(rewards) or isinstance(rewards, str) else rewards
            config = config.with_parameters({"GRPO.rewards": list(map(_with_name, listed))})
        if mode == COMPARE:
            return importlib.import_module("trainer.commands.compare").run(config)
        with _with_data(config, {} if data is None else data) as config:
            return call_in_large_chunk(_run_model, config, mode, callbacks or ())


def load(folder: str | os.PathLike[str], parameters: Sequence[str] = ()) -> "Predictor":
    """A run's folder, its model/ or a hub id, ready to predict. `parameters` are gin bindings."""
    with restoring_bindings():
        config = load_config([], [*_PREDICTOR_DEFAULTS, *parameters], environment.prepare)
        refuse_renamed_methods(config.run.task)
        environment.prepare(config.hardware)
        from trainer.api.predictor import Predictor

        return Predictor(os.fspath(folder), config, list_bound_parameters(parameters))
