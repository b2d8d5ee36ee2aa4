"""Fine-tune Hugging Face checkpoints with TensorFlow. docs/python.md describes this interface."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer.api import load, run
from trainer.callbacks import Callback, RunInfo
from trainer.callbacks.mlflow import MLflow
from trainer.config import Config
from trainer.config.loading import load_config
from trainer.data.examples import Examples
from trainer.errors import Interrupted, TrainerError, UserError

if TYPE_CHECKING:
    from trainer.tasks.interface import *  # noqa: F403

# These bring in TensorFlow, which must not load before its environment is set.
_TASK_TYPES = ("Task", "Split", "Scores", "Outputs", "Batch", "DropoutRng", "Transformer", "Pretrained")
_TASK_PARTS = ("Setup", "PretrainedHead", "Batching", "WholeFile", "GradCache", "FrozenModel", "Exporting")
_FOR_TASKS = (*_TASK_TYPES, *_TASK_PARTS, "Serving", "HeadRequest")
__all__ = [
    "Callback",
    "Config",
    "Examples",
    "Interrupted",
    "MLflow",
    "RunInfo",
    "TrainerError",
    "UserError",
    "load",
    "load_config",
    "run",
    *_FOR_TASKS,
]


def __getattr__(name: str) -> Any:
    if name not in _FOR_TASKS:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    importlib.import_module("trainer.runtime.environment").prepare()
    return getattr(importlib.import_module("trainer.tasks.interface"), name)
