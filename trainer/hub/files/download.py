"""Fetches a model's files from the Hugging Face hub, and tells an outage from a wrong name."""

import logging
from pathlib import Path

import huggingface_hub
from google.api_core.exceptions import RetryError
from google.api_core.retry import Retry
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

from trainer.errors import Interrupted, TrainerError, UserError
from trainer.storage.retries import with_backoff

logger = logging.getLogger("trainer")

# Errors are matched by name, since huggingface_hub's releases use different HTTP clients. A failure to
# connect is not retried, because a misspelt folder on a machine with no network gives one too.
_BROKEN_TRANSFERS = ("ReadError", "ReadTimeout", "RemoteProtocolError")


def download(
    name: str,
    revision: str | None,
    patterns: list[str],
    in_subfolders: bool = False,
    first: str = "config.json",
) -> Path:
    """The folder in the hub's cache that holds the matching files. It is named after their commit."""
    warned = False

    def snapshot() -> str:
        # As in transformers, get the commit from a file. A mirror's listing may name a commit that it lacks.
        commit = Path(huggingface_hub.hf_hub_download(name, first, revision=revision)).parent.name
        ignored = None if in_subfolders else ["*/*"]
        return huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=patterns, ignore_patterns=ignored
        )

    def warn_once(error: Exception) -> None:
        nonlocal warned
        if not warned:
            logger.warning("The Hugging Face hub is failing (%s). Trying again.", _first_line(error))
        warned = True

    try:
        return Path(with_backoff(Retry(_is_outage))(snapshot, on_error=warn_once)())
    except TrainerError:  # raised by the SIGTERM handler
        raise
    except RetryError as error:
        raise Interrupted(
            f"The Hugging Face hub kept failing for {name!r} ({_first_line(error.cause)}). "
            "Run the same command again."
        ) from error
    except RevisionNotFoundError as error:
        raise UserError(
            f"The model {name!r} has no revision {revision or 'main'!r} on the Hugging Face hub. Name one "
            "of its branches, tags or commits in Model.revision, or in that model's own setting for it."
        ) from error
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        raise UserError(
            f"The model {name!r} is no folder here, and could not be fetched from the Hugging Face hub "
            f"({_first_line(error)}). Check its name, the network and, if it is private, HF_TOKEN."
        ) from error


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        return status in (408, 429) or status >= 500
    if type(error).__name__ in _BROKEN_TRANSFERS:
        return True
    # The hub's client reports a failed request as a file that its cache lacks.
    return error.__cause__ is not None and _is_outage(error.__cause__)


def _first_line(error: BaseException) -> str:
    if isinstance(error.__cause__, HfHubHTTPError):  # The cause has the HTTP status.
        error = error.__cause__
    return str(error).strip().partition("\n")[0]
