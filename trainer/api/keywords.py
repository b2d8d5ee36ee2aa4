"""Finds the gin file and the gin parameters that the arguments of `trainer.train` stand for."""

import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from trainer.config import Config
from trainer.config.loading import shipped_files
from trainer.config.parameters import suggest_parameter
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


def _list_unused_scopes(task: Any, distils: bool) -> set[str]:
    """The scopes of other tasks. A user's own task may inherit from any shipped one."""
    if not isinstance(task, str):
        return set()
    used = {task.replace("_", ""), *["embedding"] * (task == "features"), *["distillation"] * distils}
    return {scope.gin_name() for scope in Config().tasks if scope.gin_name().lower() not in used}


def _find_parameter(keyword: str, config: Config, distils: bool) -> str:
    named = [name for name in config.parameters() if name.partition(".")[2] == keyword]
    if not named:
        raise UserError(f"There is no setting {keyword!r}. {suggest_parameter(keyword)}")
    unused = _list_unused_scopes(config.run.task, distils)
    matches = [name for name in named if name.partition(".")[0] not in unused]
    if not matches:
        raise UserError(
            f"{keyword} stands for {' or '.join(named)}, which this {config.run.task} job does not use."
        )
    if len(matches) > 1:
        raise UserError(
            f"The setting {keyword!r} could be {' or '.join(matches)}. "
            f'Give its scope too, as in **{{"{matches[0]}": ...}}.'
        )
    return matches[0]


def resolve_keywords(settings: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """The settings under their gin names, for the job in `config`. A key with a dot has its scope already."""
    given = settings.keys() & {"teacher", "Distillation.teacher"}
    distils = bool(given or config.parameters()["Distillation.teacher"])
    return {
        key if "." in key else _find_parameter(key, config, distils): value for key, value in settings.items()
    }
