"""Finds a checkpoint's files: in a folder, on gs:// or on the Hugging Face hub. No code, no pickle."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub

from trainer import storage
from trainer.errors import UserError

EXTRA_WEIGHTS = "trainer_weights.safetensors"  # those that no Hugging Face class has
_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja"]
_SAFETENSORS = ["model.safetensors", "model-*.safetensors", EXTRA_WEIGHTS]
_KERAS_WEIGHTS = ["tf_model.h5", "tf_model-*.h5"]


def locate(name: str, with_weights: bool) -> Path:
    if storage.is_remote(name) and not storage.exists(storage.join(name, "config.json")):
        raise UserError(f"{name} has no config.json. Name a model's folder, such as a run's model/.")
    if storage.is_remote(name):
        return storage.local_copy(name)
    if (folder := Path(name).expanduser()).exists():
        if not (folder / "config.json").is_file():
            hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
            raise UserError(f"{name} is not a model's folder: it has no config.json.{hint}")
        return folder
    folder = _download(name, _DESCRIPTIONS + (_SAFETENSORS if with_weights else []))
    if with_weights and not weight_files(folder):
        folder = _download(name, _KERAS_WEIGHTS)
    return folder


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's errors share no base class with those of its HTTP client
        raise UserError(
            f"The model {name!r} is no folder here, and could not be fetched from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). "
            "Check its name, the network and, if it is private, HF_TOKEN."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or copy the model again.") from error


def weight_files(folder: Path) -> list[Path]:
    extra = list(folder.glob(EXTRA_WEIGHTS))
    for single in ("model.safetensors", "tf_model.h5"):
        if (folder / single).exists():
            return [folder / single, *extra]
        if (index := folder / f"{single}.index.json").exists():
            shards = [
                folder / Path(name).name for name in sorted(set(read_json(index)["weight_map"].values()))
            ]
            if any(shard.exists() for shard in shards):
                return shards + extra
    return extra
