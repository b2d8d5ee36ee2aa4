"""Repeats a request to the Hugging Face hub while the hub is failing, as opposed to refusing."""

import logging
from collections.abc import Callable
from typing import TypeVar

from google.api_core.exceptions import RetryError
from google.api_core.retry import Retry
from huggingface_hub.errors import HfHubHTTPError

from trainer.errors import Interrupted
from trainer.storage.retries import with_backoff

logger = logging.getLogger("trainer")
Result = TypeVar("Result")

# Errors are matched by name, since huggingface_hub's releases use different HTTP clients. A failure to
# connect is not retried, because a misspelt folder on a machine with no network gives one too.
_BROKEN_TRANSFERS = ("ReadError", "ReadTimeout", "RemoteProtocolError")


def ask_hub(request: Callable[[], Result], name: str) -> Result:
    warned = False

    def warn_once(error: Exception) -> None:
        nonlocal warned
        if not warned:
            logger.warning("The Hugging Face hub is failing (%s). Trying again.", first_line(error))
        warned = True

    try:
        return with_backoff(Retry(_is_outage))(request, on_error=warn_once)()
    except RetryError as error:
        raise Interrupted(
            f"The Hugging Face hub kept failing for {name!r} ({first_line(error.cause)}). "
            "Run the same command again."
        ) from error


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        return status in (408, 429) or status >= 500
    if type(error).__name__ in _BROKEN_TRANSFERS:
        return True
    # The hub's client reports a failed request as a file that its cache lacks.
    return error.__cause__ is not None and _is_outage(error.__cause__)


def first_line(error: BaseException) -> str:
    # The cause has the HTTP status, or says why a data set's file cannot be parsed.
    if isinstance(error.__cause__, HfHubHTTPError | ValueError):
        error = error.__cause__
    return str(error).strip().partition("\n")[0]
