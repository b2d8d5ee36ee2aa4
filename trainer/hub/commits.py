"""The settings that name a model on the hub, and the commits that a run records for them."""

from trainer.config import Config

# Each model's setting, with that of its revision. An adapter comes first, since it may name its base's.
_REVISIONS = {
    "Model.adapter": "Model.adapter_revision",
    "Model.name": "Model.revision",
    "Model.decoder_name": "Model.decoder_revision",
    "Distillation.teacher": "Distillation.teacher_revision",
    "Preference.reference": "Preference.reference_revision",
}
REVISION_PARAMETERS = tuple(_REVISIONS.values())


def commit_key(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def list_models(config: Config, mode: str) -> list[tuple[str, str]]:
    """The settings that name a model which this mode opens, each with that of its revision."""
    unused = []
    if mode in ("eval", "predict"):
        unused.append("Distillation.teacher")
    if mode == "predict" or config.run.task != "preference":
        unused.append("Preference.reference")
    values = config.parameters()
    return [(name, revision) for name, revision in _REVISIONS.items() if values[name] and name not in unused]


def with_commits(config: Config, commits: dict[str, str]) -> Config:
    """The config with each revision replaced by its commit, where `commits` has one."""
    values = config.parameters()
    keys = {revision: commit_key(values[name], values[revision]) for name, revision in _REVISIONS.items()}
    return config.with_parameters(
        {revision: commits[key] for revision, key in keys.items() if key in commits}
    )
