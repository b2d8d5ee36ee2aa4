"""What makes a job the same job. Layout, precision, logging and saving are free to change."""

import json
from typing import Any

from trainer.config import Config
from trainer.config.loading import bindings_of_the_job, spelled
from trainer.data.dataset import Dataset
from trainer.errors import DifferentJob
from trainer.hub.commits import revision_parameters
from trainer.jobs.best_metric import greater_is_better
from trainer.jobs.job import Job
from trainer.jobs.reward_models import open_reward_job
from trainer.storage.checksums import digest
from trainer.tasks.parts import Setup, get_part
from trainer.tasks.rollouts import Rollouts

_FIXED_SCOPES = ("Optimizer", "Data", "Model")  # The tasks' scopes are fixed too.
_FIXED = ("Run.task", "Run.seed", "Training.batch_size", "Training.best_metric")

HOW_TO_START_AFRESH = (
    "To start afresh, choose another Run.output_dir, or set Run.overwrite=True to replace this run."
)

# These are keys in job.json, beside the gin names.
FROZEN_MODEL = "Distillation.teacher or Preference.reference"
REWARD_MODEL = "The reward model"
MODEL_SETTINGS = "The model's pooling or prompts"
EXAMPLES = "The training examples"
DIRECTION = "Training.greater_is_better"
_BY_CONTENT = ("Model.name", "Model.adapter", "Data.train", "Data.eval", FROZEN_MODEL, REWARD_MODEL)
# Each of these follows from other entries, so it is named only if nothing else has changed.
_CONSEQUENCES = ("Data.eval", FROZEN_MODEL, MODEL_SETTINGS, DIRECTION, EXAMPLES)
_EXPLANATIONS = {
    MODEL_SETTINGS: "have changed",
    EXAMPLES: "are encoded differently, as after a change to the task's code, a template or a library",
}


def is_compared(parameter: str) -> bool:
    """Whether a run that resumes must have the same value for it."""
    defaults = Config()
    # A model is compared by its content, and not by where it is.
    locations = revision_parameters(defaults)
    if parameter in (*locations, *locations.values(), *defaults.parameters_that("may_change_on_resume")):
        return parameter in ("Model.name", "Model.adapter")
    scopes = (*_FIXED_SCOPES, *(scope.gin_name() for scope in defaults.tasks))
    return parameter in _FIXED or parameter.partition(".")[0] in scopes


def identity(job: Job, train: Dataset, evaluation: Dataset | None) -> dict[str, Any]:
    config = job.config
    values = {name: spelled(value) for name, value in config.parameters().items() if is_compared(name)}
    values |= {
        "Model.name": job.source.fingerprint(),
        "Model.adapter": digest([job.adapter.digest, job.adapter.settings]) if job.adapter else "",
        MODEL_SETTINGS: digest(get_part(job.task, Setup).checkpoint_settings()),
        FROZEN_MODEL: job.frozen.source.fingerprint() if job.frozen else "",
        "Data.train": train.fingerprint,
        EXAMPLES: train.examples.content_digest(),
        "Data.mixture": spelled(list(config.data.mixture.values()) if config.data.mixture else None),
        "Data.max_length": spelled(job.task.encoder.max_length),
        # Scores on another file could not be compared with the best so far.
        "Data.eval": evaluation.fingerprint if evaluation and config.training.best_metric else "",
        DIRECTION: spelled(greater_is_better(job.task)),
    }
    if isinstance(job.task, Rollouts):  # Its examples are generated, and rewarded by these models.
        values |= {f"Generation.{name}": spelled(value) for name, value in vars(config.generation).items()}
        rewards = (open_reward_job(name, config).source.fingerprint() for name in job.task.reward_models())
        values[REWARD_MODEL] = " ".join(rewards)
    return json.loads(json.dumps(values | bindings_of_the_job(config)))


def prediction_digest(config: Config) -> str:
    """Defaults are left out, so that a new parameter does not outdate the results of finished runs."""
    generation = {name: value for name, value in vars(config.generation).items() if value is not None}
    return digest([generation, config.changed_parameters_that("affect_predictions")])


def evaluation_digest(config: Config, evaluation: Dataset | None) -> str:
    """A digest of everything that a run's final scores depend on, apart from its weights."""
    if evaluation is None:
        return ""
    return digest([evaluation.fingerprint, evaluation.examples.content_digest(), prediction_digest(config)])


def _is_same(first: str, second: str) -> bool:
    try:
        return first == second or float(first) == float(second)
    except ValueError:
        return False


def _unset_value(name: str) -> str:
    """What an identity that lacks this entry stands for."""
    defaults = Config().parameters()
    if name in _BY_CONTENT:
        return ""
    return spelled(defaults[name]) if name in defaults else "not set"


def find_changes(stored: dict[str, Any], current: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The entries that differ, each with its stored value and its current one."""
    changes = {}
    for name in stored | current:
        old, new = (each[name] if name in each else _unset_value(name) for each in (stored, current))
        if not _is_same(old, new):
            changes[name] = (old, new)
    return changes


def _describe_change(name: str, old: str, new: str) -> str:
    if name in _BY_CONTENT:
        return f"{name} has other content" if old else f"{name} is now set"
    return f"{name} {_EXPLANATIONS.get(name, f'was {old} and is now {new}')}"


def refuse_changes(stored: dict[str, Any], current: dict[str, Any], folder: str) -> None:
    changes = find_changes(stored, current)
    if not changes:
        return
    causes = [name for name in changes if name not in _CONSEQUENCES]
    named = causes or [name for name in _CONSEQUENCES if name in changes][:1]
    lines = [f"  {_describe_change(name, *changes[name])}" for name in named]
    remedy = f"Put that back to resume it. {HOW_TO_START_AFRESH}"
    raise DifferentJob("\n".join([f"{folder} holds a different job:", *lines, remedy]))
