"""`trainer.train`, `run` and `load`. The modes import TensorFlow, so each is loaded only when it is run."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trainer.api.keywords import find_gin_file, resolve_keywords
from trainer.callbacks import Callback
from trainer.commands.terminal import logging_to_notebook
from trainer.config import Config
from trainer.config.gin_state import restoring_bindings
from trainer.config.loading import list_bound_parameters, load_config
from trainer.config.parameters import Parameters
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
_ROLES = ("train", "eval", "predict", "corpus")
_MODULES = {"eval": "evaluate"}
# XLA would compile for every new shape of input, and a call to `predict` must not wait for other hosts.
_PREDICTOR_DEFAULTS = {"Hardware.strategy": "one_device", "Hardware.xla": False}
_NEEDED_TO_LOAD = ("Run.task", "Model.keras_model")  # An export cannot hold the user's own code.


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


def _open_predictor(folder: str, config: Config, given: Collection[str]) -> "Predictor":
    defaults = {name: value for name, value in _PREDICTOR_DEFAULTS.items() if name not in given}
    config = config.with_parameters(defaults)
    refuse_renamed_methods(config.run.task)
    environment.prepare(config.hardware)
    from trainer.api.predictor import Predictor

    with restoring_bindings():
        return Predictor(folder, config, given)


def load(folder: str | os.PathLike[str], parameters: Parameters = ()) -> "Predictor":
    """A run's folder, its model/ or a hub id, ready to predict. `parameters` are as for `load_config`."""
    with restoring_bindings():
        config = load_config([], parameters, environment.prepare)
        return _open_predictor(os.fspath(folder), config, list_bound_parameters(parameters))


def train(
    task: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    train: Any = None,
    eval: Any = None,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "Predictor":
    """Runs the gin file of a task, and returns the trained model with its `scores`.

    `task` may also be the path of a gin file. `train` and `eval` are paths or rows in memory. Every other
    keyword is a gin parameter without its scope, such as `learning_rate`.
    """
    file = find_gin_file(task)
    data = {"train": train, "eval": eval, "corpus": settings.pop("corpus", None)}
    rewards = settings.pop("rewards", None)
    named = {name: value for name, value in (("Model.name", model), ("Run.output_dir", output_dir)) if value}
    given = named | resolve_keywords(settings, load_config(file, (), environment.prepare))
    config = _expand_user(load_config(file, given))
    if not (config.model.name and config.run.output_dir):
        raise UserError("trainer.train needs a model= to start from, and an output_dir= to write to.")
    scores = run(config, data=data, rewards=rewards)
    code = {name: value for name in _NEEDED_TO_LOAD if callable(value := config.parameters()[name])}
    # The scopes go back to their defaults, and the bindings of the user's own classes stay.
    unset = config.with_parameters(Config().parameters() | code)
    trained = _open_predictor(config.required("Run.output_dir"), unset, code)
    trained.scores = scores
    return trained
