"""Holds a job to one commit of each hub model, on every worker and after every restart."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.commands.outputs import COMMITS, commit_key
from trainer.commands.workspace import Workspace
from trainer.config import Config
from trainer.hub import files

_REVISION_FIELDS = {"name": "revision", "decoder_name": "decoder_revision"}
_COMMIT_CHARACTERS = 64  # room for SHA-256 as well as SHA-1


@dataclass(frozen=True)
class Pinned:
    config: Config  # the user's, with a commit for each revision
    commits: dict[str, str]  # by "hub id", or "hub id@revision" where the user named one

    def record(self) -> dict[str, Any]:
        return {COMMITS: self.commits}


def pin(space: Workspace, stored_job: dict[str, Any] | None = None) -> Pinned:
    """Every worker must call it. The chief takes the commits in `stored_job`, or else asks the hub."""
    recorded = (stored_job or {}).get(COMMITS, {})
    model = space.config.model
    commits = {}
    revisions: dict[str, Any] = {}
    for name_field, revision_field in _REVISION_FIELDS.items():
        name = getattr(model, name_field)
        revision = getattr(model, revision_field)
        wanted = commit_key(name, revision)
        commit = None
        with space.together():
            if name and space.runtime.is_chief:
                commit = recorded.get(wanted) or files.commit_of(name, revision)
        if commit := _from_chief(commit, space):
            commits[wanted] = commit
            revisions[revision_field] = commit
    pinned_model = dataclasses.replace(model, **revisions)
    return Pinned(dataclasses.replace(space.config, model=pinned_model), commits)


def _from_chief(commit: str | None, space: Workspace) -> str:
    text = (commit or "").encode().ljust(_COMMIT_CHARACTERS)
    words = space.runtime.gather(np.frombuffer(text, np.int64))[0]
    return words.tobytes().decode().strip()
