"""What makes a job the same job. Layout, precision, logging and saving are free to change."""

import json
from typing import Any

from trainer.data.cache import digest
from trainer.datasets.dataset import Dataset
from trainer.errors import UserError
from trainer.gin_config import bindings_of_the_job, spelled
from trainer.runs.job import Job

_FIXED_SCOPES = ("Optimizer", "Classification", "MaskedLM", "QuestionAnswering", "Data", "Model")
_FIXED = (
    *("Run.task", "Run.seed", "Training.batch_size", "Training.best_metric"),
    *("Embedding.scale", "Preference.beta", "Distillation.weight", "Distillation.temperature"),
)
_GUIDE = "Distillation.teacher or Preference.reference"
_FREE = (
    *("Model.recompute", "Model.decoder_name", "Data.pack", "Data.eval", "Data.eval_target", "Data.predict"),
    *("Data.train_target", "QuestionAnswering.max_answer_length", "QuestionAnswering.allow_no_answer"),
    *("Model.revision", "Model.decoder_revision"),  # the files' content is compared instead
)
_BY_CONTENT = ("Model.name", "Model.adapter", "Data.train", "Data.eval", _GUIDE)


def identity(job: Job, train: Dataset, evaluation: Dataset | None) -> dict[str, Any]:
    config = job.config
    values = {
        name: spelled(value)
        for name, value in config.parameters().items()
        if (name in _FIXED or name.partition(".")[0] in _FIXED_SCOPES) and name not in _FREE
    }
    values |= {
        "Model.name": job.source.fingerprint(),
        "Model.adapter": digest([job.adapter.digest, job.adapter.settings]) if job.adapter else "",
        _GUIDE: job.guide.source.fingerprint() if job.guide else "",
        "Data.train": train.fingerprint,
        "Data.mixture": spelled(list(config.data.mixture.values()) if config.data.mixture else None),
        "Data.max_length": spelled(job.task.encoder.max_length),
        # Scores on another file could not be compared with the best so far.
        "Data.eval": evaluation.fingerprint if evaluation and config.training.best_metric else "",
    }
    return json.loads(json.dumps(values | bindings_of_the_job(config)))


def _same(first: str, second: str) -> bool:
    try:
        return first == second or float(first) == float(second)
    except ValueError:
        return False


def refuse_changes(stored: dict[str, Any], current: dict[str, Any], folder: str) -> None:
    """A parameter that the stored job lacks is newer than it, and is not compared."""
    changes = [
        f"  {name} has other content"
        if name in _BY_CONTENT
        else f"  {name} was {old} and is now {current.get(name)}"
        for name, old in stored.items()
        if not _same(old, current.get(name, ""))
    ]
    # These would change what is learnt from here on, though the stored job could not have named them.
    changes += [
        f"  {name} is now set"
        for name in (_GUIDE, "Model.adapter")
        if name not in stored and current.get(name)
    ]
    if len(changes) > 1:
        followers = ("  Data.eval has", f"  {_GUIDE} has")  # a reference is the starting model
        changes = [change for change in changes if not change.startswith(followers)] or changes
    if changes:
        remedy = "Put that back to resume it, or choose another Run.output_dir."
        raise UserError("\n".join([f"{folder} holds a different job:", *changes, remedy]))
