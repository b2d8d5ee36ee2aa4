"""The defaults that have changed since format 1, as the settings that bring each one back."""

from typing import Any

from trainer.config import Config
from trainer.runs.job import Job
from trainer.tasks.schema import DataSchema


def settings_in_effect(config: Config, schema: DataSchema) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if config.run.task == "classification" and schema.classes is None:
        settings["Classification.problem"] = "regression"
    return settings


def comparable_identity(old: dict[str, str]) -> dict[str, str]:
    return old


def explained_changes(old: dict[str, str], job: Job) -> list[str]:
    return []
