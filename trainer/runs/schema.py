"""Finds how the run in an output folder began, and tells every worker."""

import json
import logging
from typing import Any

import numpy as np

from trainer.checkpoints.store import CheckpointStore
from trainer.datasets.dataset import Dataset
from trainer.runs.job import Job
from trainer.runtime.devices import Runtime
from trainer.tasks.schema import DataSchema

logger = logging.getLogger("trainer")

KEY = "beginning"  # in job.json, and in each checkpoint's record


def stored_beginning(store: CheckpointStore, finished_job: dict[str, Any]) -> DataSchema:
    """`finished_job` is job.json if the folder has a model, whose checkpoints may have been deleted."""
    record = store.newest_record() or finished_job
    if not record:
        return DataSchema()
    stored = record.get(KEY, {})
    return DataSchema(stored.get("columns"), stored.get("classes"))


def to_record(job: Job, train: Dataset) -> dict[str, Any]:
    """What job.json and each checkpoint hold, so that a later release need not guess it."""
    chosen = DataSchema(train.file_split.columns, job.task.classes())
    return {KEY: vars(chosen)}


def from_chief(schema: DataSchema, runtime: Runtime) -> DataSchema:
    """The chief's, on every worker. Only the chief is sure to see the output folder."""
    text = json.dumps(vars(schema)).encode()
    length = int(runtime.gather(np.array([len(text)], np.int64))[0, 0])
    whole_words = length + -length % 8
    words = np.frombuffer(text[:whole_words].ljust(whole_words), np.int64)
    return DataSchema(**json.loads(runtime.gather(words)[0].tobytes()))
