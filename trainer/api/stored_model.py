"""Finds the task and the settings of a checkpoint that `trainer.load` is given."""

import os
from typing import Any

from trainer import storage
from trainer.config import Model
from trainer.errors import UserError
from trainer.hub.adapters.reading import Adapter, open_adapter
from trainer.hub.files import lookup
from trainer.hub.head_classes import head_kind_of_class
from trainer.hub.pretrained import NOTES_KEY
from trainer.hub.sentence_transformers.cross_encoder import is_saved_cross_encoder
from trainer.tasks.registry import shipped_tasks


def find_model_folder(folder: str) -> str:
    """Given a run's folder, returns its model/."""
    folder = os.path.expanduser(folder)
    if storage.exists(storage.join(folder, "model/config.json")) and not storage.exists(
        storage.join(folder, "config.json")
    ):
        return storage.join(folder, "model")
    if storage.exists(storage.join(folder, "job.json")):
        raise UserError(f"The run in {folder} has not written its model yet. Resume it first.")
    return folder


class StoredModel:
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
