"""The facts on an export's card. A card is made to be published, so it names no folder and no secret."""

import dataclasses
import posixpath
from typing import Any

from trainer import storage
from trainer.config import Config
from trainer.config.loading import spelled
from trainer.data.dataset import Dataset
from trainer.hub.local_paths import is_hub_id
from trainer.jobs.session import Session
from trainer.redaction import mask_message
from trainer.reports.card import model_card
from trainer.tasks.base import Scores

_SETTINGS = ("Optimizer.", "Model.", "Run.seed", "Training.batch_size", "Export.dtype")
_MODELS = ("Model.name", "Model.decoder_name", "Model.adapter")
_FOLDER = "a local folder"


def _name_data(path: str) -> str:
    """A file's own name or pattern, without its folders. A data set on the hub is public."""
    if path.startswith("hf://"):
        return path
    name = posixpath.basename(path)
    return _FOLDER if storage.is_folder(path) or not name else mask_message(name)


def _without_folders(dataset: Dataset) -> Dataset:
    split = dataset.file_split
    read_as = split.read_as
    if split.target_path:
        read_as = read_as.replace(split.target_path, _name_data(split.target_path))
    path = " + ".join(map(_name_data, split.path.split(" + ") if dataset.sources else [split.path]))
    return dataclasses.replace(
        dataset,
        file_split=dataclasses.replace(split, path=path, read_as=read_as),
        sources=tuple(map(_without_folders, dataset.sources)),
    )


def _list_settings(config: Config) -> dict[str, Any]:
    settings = {
        name: spelled(value) if callable(value) else value
        for name, value in config.parameters().items()
        if value is not None and name.startswith(_SETTINGS)
    }
    return settings | {
        name: _FOLDER for name in _MODELS if name in settings and not is_hub_id(settings[name])
    }


def render_card(config: Config, session: Session, scores: Scores | None, notes: list[str]) -> str:
    job = session.job
    datasets = filter(None, (session.train, session.evaluation))
    return model_card(
        base_model=job.source.name if is_hub_id(job.source.name) else None,
        task=job.task.name,
        pipeline_tag=job.task.pipeline_tag,
        data={each.split.name: _without_folders(each).describe() for each in datasets},
        settings=_list_settings(config)
        | {"steps": session.total_steps, "precision": session.runtime.precision},
        scores=scores.metrics if scores else None,
        notes=notes,
    )
