"""Restarts the command with exec, which is the only way to get back GPU memory that XLA has leaked."""

import json
import os
import sys
from typing import Any, NoReturn

from trainer.errors import Interrupted

_NOTES = "TRAINER_RESTART_NOTES"
_first_environment: dict[str, str] = {}


class RestartNeeded(Interrupted):
    """Unwinds the job as a preemption would. The command line then calls `start_again`."""

    def __init__(self, message: str, notes: dict[str, Any]) -> None:
        super().__init__(message)
        self.notes = notes


def allow() -> None:
    """Only the command line calls this, since exec would replace a program that imports the trainer."""
    _first_environment.update(os.environ)


def is_allowed() -> bool:
    return bool(_first_environment)


def notes() -> dict[str, Any]:
    """What the process passed on when it restarted, such as the smaller layout to use."""
    return json.loads(os.environ.get(_NOTES, "{}"))


def start_again(needed: RestartNeeded) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    environment = _first_environment | {_NOTES: json.dumps(notes() | needed.notes)}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
