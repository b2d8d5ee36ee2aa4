"""The GCS client, its retries, and what its errors mean to a user."""

import errno
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import requests
from google.api_core import exceptions as api
from google.api_core.retry import Retry
from google.auth import exceptions as auth
from google.auth.credentials import AnonymousCredentials
from google.cloud.storage import Client
from google.cloud.storage.retry import DEFAULT_RETRY

from trainer.errors import Interrupted, TrainerError, UserError
from trainer.storage.paths import split
from trainer.storage.retries import with_backoff

T = TypeVar("T")

_CREDENTIALS_REMEDY = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a key file."
)


class Changed(TrainerError):
    """The object is no longer at the generation that the request named."""


class ChecksumMismatch(Exception):
    """A download differs from the object's checksum."""


def not_found_error(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or directory", path)


def library_retry() -> Retry:
    """For 429, 5xx and cut connections. Given to a transfer, it repeats one chunk and not the whole file."""
    return with_backoff(DEFAULT_RETRY)


def _is_also_transient(error: Exception) -> bool:
    """Errors that the library does not retry but we do: corrupt transfers and token service outages."""
    if isinstance(error, auth.RefreshError):
        return error.retryable or isinstance(error.__cause__, auth.TransportError)
    if isinstance(error, api.BadRequest):
        return "CRC32C" in str(error)
    return isinstance(error, ChecksumMismatch | requests.JSONDecodeError)


@functools.cache
def _client(emulator: str | None) -> Client:
    # With no project named, the client does not need one.
    return Client(project=None, credentials=AnonymousCredentials() if emulator else None)


def call(path: str, request: Callable[[Any, str], T]) -> T:
    """Run `request(bucket, object name)` until it works. It must be safe to repeat.

    The library's retry policy wraps the whole request, so that a write can check the lease
    before each attempt. A 404 is raised as FileNotFoundError.
    """
    bucket, name = split(path)
    retried = with_backoff(Retry(_is_also_transient))(library_retry()(request))
    try:
        client = _client(os.environ.get("STORAGE_EMULATOR_HOST"))
        return retried(client.bucket(bucket), name)
    except api.RetryError as error:
        raise Interrupted(
            f"Cloud Storage kept failing for {path}: {error.cause}. Run the same command again to resume."
        ) from error
    except api.NotFound as error:
        raise not_found_error(path) from error
    except api.PreconditionFailed as error:
        raise Changed(f"{path} was changed by another process.") from error
    except auth.DefaultCredentialsError as error:
        raise UserError(f"{path} needs Google Cloud credentials: {error}\n{_CREDENTIALS_REMEDY}") from error
    except (auth.RefreshError, api.Unauthorized) as error:
        raise UserError(
            f"The Google Cloud credentials were not accepted for {path}: {error}\n{_CREDENTIALS_REMEDY}"
        ) from error
    except api.Forbidden as error:
        raise UserError(
            f"Permission denied for {path}: {error.message}\n"
            f"On the bucket {bucket}, the account needs roles/storage.objectViewer to read and "
            "roles/storage.objectUser to write. A VM also needs a read-write storage access scope."
        ) from error
    except api.GoogleAPICallError as error:
        raise TrainerError(f"Cloud Storage refused a request for {path}: {error}") from error
