"""Holds a job to one commit of each hub model, on every worker and after every restart."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from trainer.commands.outputs import commit_key
from trainer.commands.workspace import Workspace
from trainer.config import Config
from trainer.hub import files

_REVISION_FIELDS = {"name": "revision", "decoder_name": "decoder_revision"}


@dataclass(frozen=True)
class Pinned:
    config: Config  # the user's, with a commit for each revision
    commits: dict[str, str]  # by "hub id", or "hub id@revision" where the user named one


def pin(space: Workspace, recorded: dict[str, str] | None = None) -> Pinned:
    """Every worker must call it. The chief takes the `recorded` commits, or else asks the hub."""
    recorded = recorded or {}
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
        if commit := space.runtime.broadcast_json(commit):
            commits[wanted] = commit
            revisions[revision_field] = commit
    pinned_model = dataclasses.replace(model, **revisions)
    return Pinned(dataclasses.replace(space.config, model=pinned_model), commits)
