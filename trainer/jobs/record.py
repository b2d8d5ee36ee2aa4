"""What job.json and each checkpoint say about a run, beside how far it has come."""

import datetime
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from trainer.config import Config
from trainer.data.dataset import Dataset
from trainer.data.split import DataSchema
from trainer.errors import UserError
from trainer.jobs.job import Job
from trainer.tasks.parts import PretrainedHead, get_part

FORMAT = 2
SCORED = "scored"  # in a finished run's job.json: the digest of the evaluation that its scores are of
EXPORTED = "exported"  # likewise, the digest of the settings for predictions that its export remembers


@dataclass(frozen=True)
class RunRecord:
    id: str
    identity: dict[str, Any] = field(default_factory=dict)
    schema: DataSchema = DataSchema()
    commits: dict[str, str] = field(default_factory=dict)  # of each hub repository, by its `commit_key`
    # These stand in for defaults that have changed since the run began.
    kept_settings: dict[str, Any] = field(default_factory=dict)
    # The steps that a number of epochs came to, where the data would now give another count.
    kept_length: dict[str, float] | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RunRecord":
        values = {each.name: stored[each.name] for each in fields(cls)}
        values["schema"] = DataSchema(**stored["schema"])
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT} | asdict(self)

    def apply_to(self, config: Config) -> Config:
        """The config with what the run keeps, wherever the user has set nothing else."""
        defaults = Config().parameters()
        given = config.parameters()
        kept = {name: value for name, value in self.kept_settings.items() if given[name] == defaults[name]}
        length = self.kept_length
        if length and not config.training.steps and config.training.epochs == length["epochs"]:
            kept["Training.steps"] = length["steps"]
        return config.with_parameters(kept)


def refuse_newer_format(stored: dict[str, Any], folder: str) -> None:
    if stored.get("format", FORMAT) > FORMAT:
        raise UserError(f"{folder} was written by a newer trainer. Upgrade to resume it.")


def new_schema() -> DataSchema:
    return DataSchema(date=datetime.date.today().isoformat())


def resolve_schema(job: Job, train: Dataset) -> DataSchema:
    """The job's schema, with the columns and classes that it has found."""
    classes = get_part(job.task, PretrainedHead).classes()
    return replace(job.task.schema, columns=train.file_split.columns, classes=classes)
