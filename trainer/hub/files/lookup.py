"""Finds a checkpoint's files in a local folder, on gs:// or on the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.config.value_types import has_type
from trainer.errors import UserError
from trainer.hub.files.config_checks import check_stored_config
from trainer.hub.files.download import download
from trainer.hub.files.json_files import read_json_object

EXTRA_WEIGHTS = "trainer_weights.safetensors"  # holds the weights that no Hugging Face class has
DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja"]
# Qwen3.5's shards have the third form.
_SAFETENSORS = ["model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors", EXTRA_WEIGHTS]
_KERAS_WEIGHTS = ["tf_model.h5", "tf_model-*.h5"]


def is_on_hub(name: str) -> bool:
    return not storage.is_remote(name) and not Path(name).expanduser().exists()


def commit_of(name: str, revision: str | None) -> str | None:
    """Resolves a hub model's revision to a commit. Returns None for a folder."""
    return download(name, revision or None, DESCRIPTIONS).name if is_on_hub(name) else None


def read_config(path: Path) -> dict[str, Any]:
    config = read_json_object(path)
    check_stored_config(config, str(path))
    return config


def stored_config(name: str, revision: str | None) -> dict[str, Any]:
    """Reads a model's config.json without downloading its weights."""
    path = storage.join(name, "config.json")
    if storage.is_remote(name) and storage.exists(path):
        return read_config(storage.local_copy(path))
    return read_config(locate(name, False, revision) / "config.json")


def locate(name: str, with_weights: bool, revision: str | None = None) -> Path:
    """A folder ignores `revision`, so that the gin file that trained a model also serves its export."""
    if storage.is_remote(name) and not storage.exists(storage.join(name, "config.json")):
        raise UserError(f"{name} has no config.json. Name a model's folder, such as a run's model/.")
    if storage.is_remote(name):
        return storage.local_copy(name)
    if (folder := Path(name).expanduser()).exists():
        if not (folder / "config.json").is_file():
            hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
            if (folder / "adapter_config.json").exists():
                hint = " It is an adapter: set Model.adapter to it, and Model.name to its base model."
            raise UserError(f"{name} is not a model's folder: it has no config.json.{hint}")
        return folder
    folder = download(name, revision or None, DESCRIPTIONS + (_SAFETENSORS if with_weights else []))
    if with_weights and not weight_files(folder):
        folder = download(name, folder.name, _KERAS_WEIGHTS)
    return folder


def _list_shards(index: Path) -> list[Path]:
    weight_map = read_json_object(index).get("weight_map", {})
    if not weight_map or not has_type(weight_map, dict[str, str]):
        raise UserError(f"{index} has no weight_map that names each weight's file. Copy the model again.")
    return [index.parent / Path(name).name for name in sorted(set(weight_map.values()))]


def weight_files(folder: Path) -> list[Path]:
    extra = list(folder.glob(EXTRA_WEIGHTS))
    for single in ("model.safetensors", "tf_model.h5"):
        if (folder / single).exists():
            return [folder / single, *extra]
        if (index := folder / f"{single}.index.json").exists():
            shards = _list_shards(index)
            if any(map(os.path.exists, shards)):
                return shards + extra
    return extra
