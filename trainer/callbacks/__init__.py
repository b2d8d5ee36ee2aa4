"""Users' code at the events of a training run, and the callbacks that we ship."""

from trainer.callbacks.base import Callback, RunInfo
from trainer.callbacks.mlflow import MLflow

__all__ = ["Callback", "MLflow", "RunInfo"]
