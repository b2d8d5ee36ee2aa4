"""Starting the command again in the same process id, with some notes for the new start."""

import json
import os
import sys
from typing import Any, NoReturn

from trainer.errors import Interrupted

_NOTES = "TRAINER_RESTART_NOTES"
_first_environment: dict[str, str] = {}


class RestartNeeded(Interrupted):
    """The job ends as a preempted one does. The command line then calls `start_again`."""

    def __init__(self, message: str, notes: dict[str, Any]) -> None:
        super().__init__(message)
        self.notes = notes


def allow() -> None:
    """For the command line. A program that calls the trainer must not be replaced."""
    _first_environment.update(os.environ)


def is_allowed() -> bool:
    return bool(_first_environment)


def notes() -> dict[str, Any]:
    """All that earlier starts have left."""
    return json.loads(os.environ.get(_NOTES, "{}"))


def start_again(needed: RestartNeeded) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    environment = _first_environment | {_NOTES: json.dumps(notes() | needed.notes)}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
