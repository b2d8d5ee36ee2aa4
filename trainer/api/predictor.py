"""`trainer.load`: finds a checkpoint's task and settings, loads it once, and predicts from Python."""

import dataclasses
import json
import os
import threading
from collections.abc import Collection
from typing import Any

from trainer import storage
from trainer.config import Config, Model
from trainer.config.gin_state import restoring_bindings
from trainer.config.loading import put_in_force
from trainer.data import readers
from trainer.data.formats import chat
from trainer.data.readers import in_memory
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.adapters.reading import Adapter, open_adapter
from trainer.hub.files import lookup
from trainer.hub.head_classes import head_kind_of_class
from trainer.hub.pretrained import NOTES_KEY
from trainer.hub.sentence_transformers.cross_encoder import is_saved_cross_encoder
from trainer.jobs.connect import connect_job
from trainer.jobs.datasets import DatasetBuilder
from trainer.jobs.job import Job
from trainer.jobs.placement import PlacedModel
from trainer.monitoring.metrics_writer import json_line
from trainer.storage.scratch import scratch_folder
from trainer.tasks.parts import Serving, get_part
from trainer.tasks.registry import shipped_tasks

_INPUTS = "inputs"  # the name of the inputs in error messages
_PLANNED_WIDTH = 1024  # tokens. Planning for a long max_length might refuse a model that fits short inputs.


def _find_model_folder(folder: str) -> str:
    """Given a run's folder, returns its model/."""
    folder = os.path.expanduser(folder)
    if storage.exists(storage.join(folder, "model/config.json")) and not storage.exists(
        storage.join(folder, "config.json")
    ):
        return storage.join(folder, "model")
    if storage.exists(storage.join(folder, "job.json")):
        raise UserError(f"The run in {folder} has not written its model yet. Resume it first.")
    return folder


class _StoredModel:
    """A checkpoint with any adapter on it. The adapter was trained last, so its notes take precedence."""

    def __init__(self, name: str, model: Model) -> None:
        self.name = name
        self._revision = model.revision
        self._config = lookup.stored_config(name, model.revision)
        self._adapter = open_adapter(model.adapter, model.adapter_revision) if model.adapter else None
        adapters_config = self._adapter.notes.get("config", {}) if self._adapter else {}
        self._adapters_notes = adapters_config.get(NOTES_KEY, {})
        self._notes = self._adapters_notes or self._config.get(NOTES_KEY, {})
        # The training run's settings that affect predictions, by gin name.
        self.settings: dict[str, Any] = self._notes.get("settings", {})

    def find_task(self) -> str:
        task = (self._adapter and self._find_adapters_task(self._adapter)) or self._find_bases_task()
        if task not in shipped_tasks():
            raise UserError(
                f"{self.name} was trained by your own task. Pass parameters that import it and set Run.task."
            )
        return task

    def _find_adapters_task(self, adapter: Adapter) -> str | None:
        if task := self._adapters_notes.get("task"):
            return task
        if task := adapter.head_kind:
            return task
        if is_saved_cross_encoder(adapter.folder):
            return "classification"
        return "embedding" if (adapter.folder / "modules.json").exists() else None

    def _find_bases_task(self) -> str:
        folder = lookup.locate(self.name, False, self._revision)
        # sentence-transformers keeps our notes when it makes a cross-encoder of another kind of export.
        if is_saved_cross_encoder(folder):
            return "classification"
        if task := self._notes.get("task"):
            return task
        if (folder / "modules.json").exists():
            return "embedding"
        (class_name, *_) = self._config.get("architectures") or [""]
        return head_kind_of_class(class_name) or "features"


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item)


class Predictor:
    def __init__(self, folder: str, config: Config, given: Collection[str]) -> None:
        """`given` has the gin names of the caller's settings. What the export remembers fills in the rest."""
        stored = _StoredModel(_find_model_folder(folder), config.model)
        known = config.parameters().keys() - set(given)
        self._remembered = {name: value for name, value in stored.settings.items() if name in known}
        task = config.run.task if "Run.task" in given else stored.find_task()
        # A column is used only where the inputs have it, so `predict` fills those in.
        remembered = {name: value for name, value in self._remembered.items() if not name.startswith("Data.")}
        config = config.with_parameters(
            remembered | {"Run.task": task, "Model.name": stored.name, "Data.predict": _INPUTS}
        )
        self._job = job = Job(config, "predict")
        widths = {"tokens": min(job.task.encoder.max_length, _PLANNED_WIDTH)}
        self._placed = PlacedModel(job, connect_job(config, "predict"), Split("predict", ""), widths)
        self._lock = threading.Lock()

    @property
    def task(self) -> str:
        return self._job.task.name

    def _arrange_rows(self, inputs: Any) -> Any:
        """A conversation is one row, not a row for each turn. A pair may be a list, as for CrossEncoder."""
        if not isinstance(inputs, list | tuple):
            return inputs
        serving = get_part(self._job.task, Serving)
        if serving.takes_conversations and chat.is_conversation(list(inputs)):
            return [list(inputs)]
        if serving.takes_pairs and all(map(_is_pair, inputs)):
            return [tuple(pair) if isinstance(pair, list) else pair for pair in inputs]
        return inputs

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
            tables[_INPUTS] = rows = in_memory.rows_of(self._arrange_rows(inputs), _INPUTS, data.text_column)
            if hasattr(inputs, "__len__") and not len(inputs):
                return []
            columns = rows.columns
            if columns == [0, 1] and get_part(self._job.task, Serving).takes_pairs:
                data = dataclasses.replace(data, text_column=0, pair_column=1)
        # The columns that training was told to use, where these inputs have them.
        present = {
            name: value
            for name, value in self._remembered.items()
            if name.startswith("Data.") and isinstance(value, str) and value in columns
        }
        with self._lock, restoring_bindings(), in_memory.as_files(tables), scratch_folder() as cache:
            put_in_force(config)
            self._job.task.config = dataclasses.replace(config, data=data).with_parameters(present)
            dataset = DatasetBuilder(self._job.task, cache).dataset("predict")
            lines = self._placed.retry_on_oom(
                lambda _: list(self._placed.inference_on(dataset).predictions())
            )
            return [json.loads(json_line(line)) for line in lines]
