"""Errors that end a job with a plain message and their own exit code."""

import difflib
import re
from collections.abc import Iterable


class TrainerError(Exception):
    """A failure that its message explains, so no traceback is shown."""

    exit_code = 1


class UserError(TrainerError):
    """The config or data is wrong. The message names the file, row or parameter, and the remedy."""

    exit_code = 2


class DifferentJob(UserError):
    """The output folder holds a run that this job cannot resume."""


class RewardError(UserError):
    """A reward could not be computed. The model is intact, so a training run saves before it ends."""


class Interrupted(TrainerError):
    """A signal, a lost peer or a preempted TPU stopped the job. The same command resumes it."""

    exit_code = 75


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the closest choice, or all of them when none is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    if close:
        return f"Did you mean {by_folded[close[0]]}?"
    return f"Choose from: {', '.join(by_folded.values())}."


def printable(text: str) -> str:
    """Escapes control characters, so that a label or a path cannot send escape codes to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
