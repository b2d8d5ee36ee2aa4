"""The settings that name a model or a data set on the hub, and the commits that a run records for them."""

from dataclasses import replace

from trainer.config import Config
from trainer.data.files import hub


def revision_parameters(config: Config) -> dict[str, str]:
    """For each gin parameter that names a model, the parameter with its revision."""
    # An adapter comes first, since it may name the revision of its base.
    revisions = {
        "Model.adapter": "Model.adapter_revision",
        "Model.name": "Model.revision",
        "Model.decoder_name": "Model.decoder_revision",
    }
    return revisions | {name: f"{name}_revision" for name in config.parameters_that("name_models")}


def commit_key(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def parameters_in_use(config: Config, mode: str) -> dict[str, str]:
    """The part of `revision_parameters` that this mode would open, if it is set."""
    unused = {scope.gin_name() for scope in config.scopes if not scope.opens_models(config.run.task, mode)}
    revisions = revision_parameters(config)
    return {name: revision for name, revision in revisions.items() if name.partition(".")[0] not in unused}


def list_models(config: Config, mode: str) -> list[tuple[str, str]]:
    """The settings that name a model which this mode opens, each with that of its revision."""
    values = config.parameters()
    return [(name, revision) for name, revision in parameters_in_use(config, mode).items() if values[name]]


def list_data_sets(config: Config, mode: str) -> list[hub.HubPath]:
    """The data sets on the hub that this mode reads."""
    data = hub.replace_paths(config.data, lambda path: path)
    paths = [data.predict] if mode == "predict" else [data.eval, data.eval_target, data.corpus]
    if mode not in ("eval", "predict"):
        paths += [data.train, data.train_target, *(data.mixture or ())]
    return [found for path in paths if path and (found := hub.parse(path))]


def with_commits(config: Config, commits: dict[str, str]) -> Config:
    """The config with each revision replaced by its commit, where `commits` has one."""
    values = config.parameters()
    revisions = revision_parameters(config)
    keys = {revision: commit_key(values[name], values[revision]) for name, revision in revisions.items()}
    data = hub.replace_paths(
        config.data, lambda path: replace(path, revision=commits.get(path.commit_key, path.revision))
    )
    return replace(config, data=data).with_parameters(
        {revision: commits[key] for revision, key in keys.items() if key in commits}
    )
