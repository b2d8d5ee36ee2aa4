"""`trainer.load`: loads a checkpoint once, and predicts from Python."""

import dataclasses
import json
import os
import threading
from collections.abc import Collection
from typing import Any

from trainer.api.stored_model import StoredModel, find_model_folder
from trainer.config import Config, Data
from trainer.config.gin_state import restoring_bindings
from trainer.config.loading import put_in_force
from trainer.data import readers
from trainer.data.dataset import Dataset
from trainer.data.formats import chat
from trainer.data.readers import in_memory
from trainer.data.split import Split
from trainer.errors import UserError, suggestion
from trainer.jobs.connect import connect_job
from trainer.jobs.job import Job
from trainer.jobs.placement import PlacedModel
from trainer.jobs.prediction_data import dataset_to_predict
from trainer.monitoring.metrics_writer import json_line
from trainer.tasks.language import GeneratingTask
from trainer.tasks.parts import PretrainedHead, Serving, get_part

_INPUTS = "inputs"  # the name of the inputs in error messages
_PLANNED_WIDTH = 1024  # tokens. Planning for a long max_length might refuse a model that fits short inputs.


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item)


class Predictor:
    def __init__(self, folder: str, config: Config, given: Collection[str]) -> None:
        """`given` has the gin names of the caller's settings. What the export remembers fills in the rest."""
        stored = StoredModel(find_model_folder(folder), config.model)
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
        self.scores: dict[str, Any] = {}  # `trainer.train` fills in the fields of eval.json.

    @property
    def task(self) -> str:
        return self._job.task.name

    @property
    def labels(self) -> list[str] | None:
        """The names of the classes or tags, in the order of a prediction's `scores`."""
        classes = get_part(self._job.task, PretrainedHead).classes()
        return classes and list(classes)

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

    def _is_one_input(self, inputs: Any) -> bool:
        takes_pairs = get_part(self._job.task, Serving).takes_pairs
        return isinstance(inputs, str) or (takes_pairs and isinstance(inputs, tuple) and _is_pair(inputs))

    def _with_generation(self, settings: dict[str, Any]) -> Config:
        config = self._job.config
        if settings and not isinstance(self._job.task, GeneratingTask):
            raise UserError(f"{min(settings)} is given, but the task {self.task} generates no text.")
        names = {name: f"Generation.{name}" for name in vars(config.generation)} | {"seed": "Run.seed"}
        if unknown := min(settings.keys() - names.keys(), default=None):
            raise UserError(f"There is no generation setting {unknown!r}. {suggestion(unknown, names)}")
        return (
            config.with_parameters({names[name]: settings[name] for name in settings}) if settings else config
        )

    def _with_columns(self, config: Config, data: Data, columns: list[Any]) -> Config:
        """Adds the columns that training was told to use, where the inputs have them."""
        present: dict[str, Any] = {
            name.removeprefix("Data."): value
            for name, value in self._remembered.items()
            if name.startswith("Data.") and isinstance(value, str) and value in columns
        }
        return dataclasses.replace(config, data=dataclasses.replace(data, **present) if present else data)

    def _encode(self, config: Config) -> Dataset:
        """Generation settings travel with the examples, so that other values need no new trace."""
        task = self._job.task
        task.config = config
        path = str(config.data.predict)
        if not isinstance(task, GeneratingTask):
            return dataset_to_predict(task, path)
        task.forget_search()
        dataset = dataset_to_predict(task, path)
        plan = self._placed.plan
        if not plan.traces_each_shape and plan.replicas == 1:
            dataset.examples.fields |= task.search.as_fields(len(dataset.examples))
        elif task.search != self._placed.planner.generation:  # The settings are constants of this graph.
            self._placed.inference = None
        return dataset

    def predict(self, inputs: Any, **generation_settings: Any) -> Any:
        """The lines of predictions.jsonl for strings, records, a DataFrame, a table, a Dataset or a Path.

        One string, or one pair as a tuple, gives one line. The keywords hold for this call alone.
        """
        if self._is_one_input(inputs):
            return self.predict([inputs], **generation_settings)[0]
        config = self._with_generation(generation_settings)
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
        with self._lock, restoring_bindings(), in_memory.as_tables(tables):
            put_in_force(config)
            dataset = self._encode(self._with_columns(config, data, columns))
            lines = self._placed.retry_on_oom(
                lambda _: list(self._placed.inference_on(dataset).predictions())
            )
            return [json.loads(json_line(line)) for line in lines]
