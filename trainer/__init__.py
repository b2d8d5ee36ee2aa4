"""Fine-tune Hugging Face checkpoints with TensorFlow. docs/python.md describes this interface."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer.api import load, run, train
from trainer.callbacks import Callback, RunInfo
from trainer.callbacks.mlflow import MLflow
from trainer.callbacks.wandb import WandB
from trainer.config import Config
from trainer.config.loading import load_config
from trainer.data.examples import Examples
from trainer.errors import Interrupted, TrainerError, UserError

if TYPE_CHECKING:
    from trainer.tasks.base import *  # noqa: F403
    from trainer.tasks.parts import *  # noqa: F403

# These bring in TensorFlow, which must not load before its environment is set.
_IN_BASE = ("Task", "Split", "Scores", "Outputs", "Batch", "DropoutRng", "Transformer", "Pretrained")
_FOR_DATA = ("Setup", "Batching", "WholeFile")
_IN_PARTS = (*_FOR_DATA, "PretrainedHead", "HeadRequest", "GradCache", "FrozenModel", "Exporting", "Serving")
__all__ = [
    "Callback",
    "Config",
    "Examples",
    "Interrupted",
    "MLflow",
    "RunInfo",
    "TrainerError",
    "UserError",
    "WandB",
    "load",
    "load_config",
    "run",
    "train",
    *_IN_BASE,
    *_IN_PARTS,
]


def __getattr__(name: str) -> Any:
    if name not in (*_IN_BASE, *_IN_PARTS):
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    importlib.import_module("trainer.runtime.environment").prepare()
    module = "trainer.tasks.base" if name in _IN_BASE else "trainer.tasks.parts"
    return getattr(importlib.import_module(module), name)
