"""What the rules of format 1 decided without recording it: changed defaults, and the files of a folder."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.config import Config
from trainer.config.loading import shipped
from trainer.data import readers
from trainer.data.files import listing
from trainer.data.split import DataSchema, Split
from trainer.errors import UserError
from trainer.jobs.job import Job
from trainer.storage.checksums import digest, file_digest
from trainer.tasks.embedding.data import group_columns
from trainer.tasks.embedding.task import Embedding

_SCALE = 20.0
_CLUTTER = re.compile(r"\..*|~\$.*|_SUCCESS|__MACOSX|Thumbs\.db|desktop\.ini")


def settings_in_effect(config: Config, schema: DataSchema, identity: dict[str, str]) -> dict[str, Any]:
    """The settings that bring back each default that has changed."""
    task = config.run.task
    settings: dict[str, Any] = {}
    if identity.get("Embedding.scale") == str(_SCALE):  # The runs of every task recorded it.
        settings["Embedding.scale"] = _SCALE
    if config.model.uses_lora or config.model.trainable_layers is not None:
        settings["Model.unfreeze_embeddings"] = False
    if task == "classification" and schema.classes is None:
        settings["Classification.problem"] = "regression"
    if task == "preference":
        settings["Preference.disable_dropout"] = False
    if task == "embedding":
        settings["Embedding.similarity"] = "cosine"
        settings |= _keep_pair_columns(config, schema)
    return settings


def _keep_pair_columns(config: Config, schema: DataSchema) -> dict[str, Any]:
    """Format 1 read one positive a row, ignored a judgement, and took a distance for a similarity."""
    if not schema.columns or not config.data.train:
        return {}
    path = readers.split_folder(shipped(config.data.train), "train")
    table = readers.open_table(path, config.data)
    partner = schema.columns["pair"][0]
    score = schema.columns.get("label", [None])[0]
    settings: dict[str, Any] = {}
    try:
        found = group_columns(table, Split("train", path), config.data, None)
    except UserError:
        return {"Data.label_column": [] if score is None else score, "Embedding.higher_is_closer": True}
    if len(found.partners) > 1:
        settings["Data.pair_column"] = partner
    if score is None and found.score:
        settings["Data.label_column"] = []
    if score is not None and found.is_reversed:
        settings["Embedding.higher_is_closer"] = True
    return settings


def prompts_in_effect(job: Job) -> dict[str, Any]:
    """Format 1 knew a side's prompt by fewer names, and gave a scored pair the default one."""
    task = job.task
    if not isinstance(task, Embedding) or job.config.data.prefix:
        return {}
    stored = task.stored_modules.prompts

    def first_of(*names: str) -> str:
        return next(filter(None, map(stored.get, names)), task.default_prompt)

    query = first_of() if task.is_scored else first_of("query")
    document = first_of() if task.is_scored else first_of("document", "passage", "corpus")
    split = job.datasets.split("train", next(iter(job.config.data.mixture or [None])))
    is_symmetric = next(task.read(split)).is_symmetric
    if task.choose_prompts(is_symmetric) == (query, document):
        return {}
    return {"Embedding.query_prompt": query, "Embedding.document_prompt": document}


def _expand_path(path: str) -> list[Path]:
    if storage.is_remote(path):
        names = sorted(storage.glob(path)) if glob.has_magic(path) else [path]
        return [storage.local_copy(name) for name in names]
    local = os.path.expanduser(shipped(path))
    names = [local] if os.path.exists(local) else sorted(glob.glob(local, recursive=True))
    return [Path(name) for name in names if "**" not in local or os.path.isfile(name)]


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    children = {name: (path / name).is_dir() for name in sorted(os.listdir(path))}
    if (saved := listing.list_saved_dataset(str(path), children)) is not None:
        return [path / name for name in saved]
    return [file for name in children if not _CLUTTER.fullmatch(name) for file in _list_files(path / name)]


def fingerprint(path: str, target_path: str | None) -> str:
    """What format 1 would record today. It read every file in a folder, even test splits and our outputs."""
    texts, targets = (
        [file for match in _expand_path(each) for file in _list_files(match)] if each else []
        for each in (path, target_path)
    )
    has_subfolders = len({file.parent for file in texts}) > 1
    return digest(
        [(file.parent.name if has_subfolders else "", file_digest(file)) for file in texts + targets]
    )
