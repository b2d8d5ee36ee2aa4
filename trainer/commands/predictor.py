"""A model that is loaded once, and then predicts for a program. Nothing is written that outlasts a call."""

import dataclasses
import json
import os
import threading
from typing import Any

from trainer import storage
from trainer.commands.connecting import connect_job
from trainer.config import Config, Run, Scope
from trainer.data import in_memory, readers
from trainer.datasets.files import Files
from trainer.errors import UserError
from trainer.gin_config import put_in_force
from trainer.gin_state import restoring_bindings
from trainer.hub import files
from trainer.hub.pretrained import NOTES_KEY
from trainer.monitoring.journal import json_line
from trainer.runs.job import Job
from trainer.runs.placement import PlacedModel
from trainer.storage.scratch import scratch_folder
from trainer.tasks import TASKS
from trainer.tasks.split import Split

_INPUTS = "inputs"  # what messages call them
_TASKS_BY_CLASS = {
    "ForSequenceClassification": "classification",
    "ForTokenClassification": "tagging",
    "ForQuestionAnswering": "question_answering",
    "ForMaskedLM": "masked_lm",
    "ForPreTraining": "masked_lm",
    "ForCausalLM": "causal_lm",
    "LMHeadModel": "causal_lm",
    "ForConditionalGeneration": "seq2seq",
    "EncoderDecoderModel": "seq2seq",
}


def _model_in(folder: str) -> str:
    folder = os.path.expanduser(folder)
    if storage.exists(storage.join(folder, "model/config.json")) and not storage.exists(
        storage.join(folder, "config.json")
    ):
        return storage.join(folder, "model")
    if storage.exists(storage.join(folder, "job.json")):
        raise UserError(f"The run in {folder} has not written its model yet. Resume it first.")
    return folder


def _task_of(name: str, revision: str | None, stored: dict[str, Any]) -> str:
    if task := stored.get(NOTES_KEY, {}).get("task"):
        if task not in TASKS:
            raise UserError(
                f"{name} was trained by your own task. Pass parameters that import it and set Run.task."
            )
        return task
    if (files.locate(name, False, revision) / "modules.json").exists():
        return "embedding"
    (class_name, *_) = stored.get("architectures") or [""]
    return next((task for ending, task in _TASKS_BY_CLASS.items() if class_name.endswith(ending)), "features")


def _with_defaults(scope: Any, remembered: dict[str, Any]) -> Any:
    """What the export remembers fills in whatever the caller has left alone."""
    untouched: Scope = type(scope)()
    changes = {
        name: remembered[f"{scope.gin_name}.{name}"]
        for name, value in vars(scope).items()
        if f"{scope.gin_name}.{name}" in remembered and value == getattr(untouched, name)
    }
    return dataclasses.replace(scope, **changes)


class Predictor:
    def __init__(self, folder: str, config: Config) -> None:
        name = _model_in(folder)
        stored = files.stored_config(name, config.model.revision)
        self._remembered = stored.get(NOTES_KEY, {}).get("settings", {})
        task = (
            config.run.task
            if config.run.task != Run().task
            else _task_of(name, config.model.revision, stored)
        )
        config = dataclasses.replace(
            config,
            run=dataclasses.replace(_with_defaults(config.run, self._remembered), task=task),
            model=dataclasses.replace(config.model, name=name),
            data=dataclasses.replace(config.data, predict=_INPUTS),
            question_answering=_with_defaults(config.question_answering, self._remembered),
            embedding=_with_defaults(config.embedding, self._remembered),
        )
        self._job = job = Job(config, "predict")
        widths = {"tokens": job.task.encoder.max_length}
        self._placed = PlacedModel(job, connect_job(config, "predict"), Split("predict", ""), widths)
        self._lock = threading.Lock()

    @property
    def task(self) -> str:
        return self._job.task.name

    @property
    def _takes_two_texts(self) -> bool:
        return self.task == "question_answering" or "pair" in self._job.task.text_inputs

    def predict(self, inputs: Any) -> list[dict[str, Any]]:
        """The lines of predictions.jsonl for strings, records, a DataFrame, a table, a Dataset or a Path."""
        config = self._job.config
        data = config.data
        tables = {}
        if isinstance(inputs, os.PathLike):
            path = readers.split_folder(os.fspath(inputs), "predict")
            data = dataclasses.replace(data, predict=path)
            columns = readers.open_table(path, data).columns if readers.holds_records(path, data) else []
        else:
            tables[_INPUTS] = rows = in_memory.rows_of(inputs, _INPUTS, data.text_column)
            if hasattr(inputs, "__len__") and not len(inputs):
                return []
            columns = rows.columns
            if columns == [0, 1] and self._takes_two_texts:
                data = dataclasses.replace(data, text_column=0, pair_column=1)
        # The columns that training was told to use, where these inputs have them.
        present = {
            name: value
            for name, value in self._remembered.items()
            if isinstance(value, str) and value in columns
        }
        with self._lock, restoring_bindings(), in_memory.as_files(tables), scratch_folder() as cache:
            put_in_force(config)
            self._job.task.config = dataclasses.replace(config, data=_with_defaults(data, present))
            dataset = Files(self._job.task, cache).dataset("predict")
            lines = self._placed.retrying(lambda _: list(self._placed.inference_on(dataset).predictions()))
            return [json.loads(json_line(line)) for line in lines]
