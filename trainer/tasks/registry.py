"""Finds the class that a config's Run.task stands for."""

import functools
from collections.abc import Callable

from trainer.config import Config
from trainer.config.scopes import classes_in_task_folders
from trainer.errors import UserError, suggestion
from trainer.hub.pretrained import Pretrained
from trainer.tasks.base import Task
from trainer.tasks.parts import PARTS


@functools.cache
def _shipped_classes() -> list[type[Task]]:
    return [kind for kind in classes_in_task_folders("task", Task) if kind.name != Task.name]


def shipped_tasks(enabled_by: str | None = None) -> dict[str, type[Task]]:
    """By name: the plain tasks, or the variants that a gin parameter turns on."""
    return {kind.name: kind for kind in _shipped_classes() if kind.enabled_by == enabled_by}


def _refuse_methods_without_part(task: type) -> None:
    """A part's methods are called only on a task that inherits the part."""
    for part in PARTS:
        methods = [name for name in vars(part) if not name.startswith("_") and hasattr(task, name)]
        if methods and not issubclass(task, part):
            raise UserError(
                f"{task.__name__} has {', '.join(methods)}, which would be ignored. Add "
                f"trainer.{part.__name__} to its base classes, or choose another name."
            )


def task_class(config: Config) -> Callable[[Config, Pretrained], Task]:
    wanted = config.run.task
    if not callable(wanted) and wanted not in shipped_tasks():
        raise UserError(f"Run.task is {wanted!r}, which is no task. {suggestion(wanted, shipped_tasks())}")
    values = config.parameters()
    switches = (kind.enabled_by for kind in _shipped_classes() if kind.enabled_by)
    enabled_by = next((parameter for parameter in switches if values[parameter]), None)
    tasks = shipped_tasks(enabled_by)
    if enabled_by and wanted not in tasks:
        raise UserError(f"{enabled_by} is set, but only these tasks take one: {', '.join(tasks)}.")
    chosen = wanted if callable(wanted) else tasks[wanted]
    if isinstance(chosen, type):
        _refuse_methods_without_part(chosen)
    return chosen
