"""Pins each hub model and data set to one commit, so that all workers and restarts load the same files."""

from trainer.config import Config
from trainer.data.files import hub
from trainer.hub.adapters.reading import commit_of_adapter, open_adapter
from trainer.hub.commits import commit_key, list_data_sets, list_models, with_commits
from trainer.hub.files import lookup
from trainer.outputs.workspace import Workspace


def _ask_hub(config: Config, parameter: str, revision: str | None) -> str | None:
    name = config.required(parameter)
    model = config.model
    if parameter == "Model.adapter":
        return commit_of_adapter(name, revision)
    if parameter == "Model.name" and model.adapter and not revision:
        revision = open_adapter(model.adapter, model.adapter_revision).base_revision(name)
    return lookup.commit_of(name, revision)


def _find_commits(config: Config, mode: str, recorded: dict[str, str]) -> dict[str, str]:
    values = config.parameters()
    commits: dict[str, str] = {}
    for name, revision in list_models(config, mode):
        key = commit_key(values[name], values[revision])
        known = commits.get(key) or recorded.get(key)
        if commit := known or _ask_hub(with_commits(config, commits), name, values[revision]):
            commits[key] = commit
    for path in list_data_sets(config, mode):
        if path.commit_key not in commits:
            commits[path.commit_key] = recorded.get(path.commit_key) or hub.find_commit(path)
    return commits


def agree_on_commits(space: Workspace, mode: str, recorded: dict[str, str]) -> dict[str, str]:
    """Every worker must call it. The chief takes the `recorded` commits, or else asks the hub.

    The keys are "hub id", or "hub id@revision" where the user named a revision.
    """
    return space.ask_chief(lambda: _find_commits(space.config, mode, recorded))


def pin_revisions(space: Workspace, mode: str) -> Config:
    """The job's config with a commit for each revision. Every worker must call it."""
    return with_commits(space.config, agree_on_commits(space, mode, {}))
