"""Finds the gin file and the gin parameters that the arguments of `trainer.train` stand for."""

import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from trainer.config import Config
from trainer.config.loading import shipped_files, suggest_parameter
from trainer.errors import UserError, suggestion


def find_gin_file(task: str | os.PathLike[str]) -> str:
    """`task` is the name of a shipped task, or the path of a gin file."""
    name = os.fspath(task)
    if name.endswith(".gin"):
        return name
    files = {PurePath(file).stem: file for file in shipped_files() if file.startswith("gin/tasks/")}
    if name not in files:
        raise UserError(f"There is no task {name!r}. {suggestion(name, files)}")
    return files[name]


def _find_parameter(keyword: str, task: Any) -> str:
    defaults = Config()
    matches = [name for name in defaults.parameters() if name.partition(".")[2] == keyword]
    if not matches:
        raise UserError(f"There is no setting {keyword!r}. {suggest_parameter(keyword)}")
    # Other tasks' scopes do not compete, so `beta` means Preference.beta for DPO.
    scopes = {scope.gin_name() for scope in defaults.tasks if not scope.is_training_only}
    others = {scope for scope in scopes if scope.lower() != str(task).replace("_", "")}
    matches = [name for name in matches if name.partition(".")[0] not in others] or matches
    if len(matches) > 1:
        raise UserError(
            f"The setting {keyword!r} could be {' or '.join(matches)}. "
            f'Give its scope too, as in **{{"{matches[0]}": ...}}.'
        )
    return matches[0]


def resolve_keywords(settings: Mapping[str, Any], task: Any) -> dict[str, Any]:
    """The settings under their gin names. A key with a dot has its scope already."""
    return {key if "." in key else _find_parameter(key, task): value for key, value in settings.items()}
