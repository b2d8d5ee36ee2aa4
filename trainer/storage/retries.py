"""Exponential backoff and the time limit for requests to a service that is failing."""

import math
import os

from google.api_core.retry import Retry

from trainer.errors import UserError


def seconds_from_environment(name: str, default: float) -> float:
    text = os.environ.get(name)
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise UserError(f"{name} is {text!r}, but must be a number of seconds above 0.")
    return seconds


def with_backoff(policy: Retry) -> Retry:
    """Adds exponential backoff and our time limit, after which the policy raises RetryError."""
    timeout = seconds_from_environment("TRAINER_RETRY_SECONDS", 180)
    return policy.with_delay(initial=0.1, maximum=8, multiplier=2).with_timeout(timeout)
