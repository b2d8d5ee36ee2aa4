"""Fetches a model's files from the Hugging Face hub, and tells an outage from a wrong name."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RevisionNotFoundError

from trainer.errors import TrainerError, UserError
from trainer.storage.hub_requests import ask_hub, first_line


def download(
    name: str,
    revision: str | None,
    patterns: list[str],
    in_subfolders: bool = False,
    first: str = "config.json",
) -> Path:
    """The folder in the hub's cache that holds the matching files. It is named after their commit."""

    def snapshot() -> str:
        # As in transformers, get the commit from a file. A mirror's listing may name a commit that it lacks.
        commit = Path(huggingface_hub.hf_hub_download(name, first, revision=revision)).parent.name
        ignored = None if in_subfolders else ["*/*"]
        return huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=patterns, ignore_patterns=ignored
        )

    try:
        return Path(ask_hub(snapshot, name))
    except TrainerError:  # raised by the SIGTERM handler, or after an outage
        raise
    except RevisionNotFoundError as error:
        raise UserError(
            f"The model {name!r} has no revision {revision or 'main'!r} on the Hugging Face hub. Name one "
            "of its branches, tags or commits in Model.revision, or in that model's own setting for it."
        ) from error
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        raise UserError(
            f"The model {name!r} is no folder here, and could not be fetched from the Hugging Face hub "
            f"({first_line(error)}). Check its name, the network and, if it is private, HF_TOKEN."
        ) from error
