"""Keeps local and bucket paths out of exports, since exports are made to be shared."""

import json
import os
import posixpath
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from trainer import storage
from trainer.errors import UserError
from trainer.hub.files.json_files import write_json
from trainer.storage.checksums import digest

PATHS_FILE = ".trainer-paths.json"  # in a run's folder; maps the aliases in its exports to paths
_ALIAS = "local:"
_CONFIGS = ("config.json", "tokenizer_config.json")
_PATH_KEYS = ("name_or_path", "_file")  # suffixes of the keys in which transformers records paths


def is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not os.path.exists(name)  # "run/model" has the form of an id too.


def without_path_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: without_path_keys(item)
        for key, item in value.items()
        if not (key.endswith(_PATH_KEYS) and isinstance(item, str) and "/" in item.replace("\\", "/"))
        if key != "_name_or_path"
    }


def remove_from_configs(folder: Path) -> None:
    """Removes paths that were copied from the checkpoint's configs, such as an encoder-decoder's halves'."""
    for file in (folder / name for name in _CONFIGS):
        stored = json.loads(file.read_bytes()) if file.exists() else {}
        cleaned = without_path_keys(stored)
        if cleaned != stored:
            write_json(file, cleaned)


def make_alias(name: str | None, paths: dict[str, str]) -> str | None:
    """Returns the name under which an export refers to another model. Records a path's alias in `paths`."""
    if name is None or is_hub_id(name):
        return name
    path = name if storage.is_remote(name) else os.path.abspath(os.path.expanduser(name))
    alias = _ALIAS + digest(path)[:16]
    paths[alias] = path
    return alias


def resolve_alias(name: str | None, export: str, setting: str) -> str | None:
    """The model that `make_alias` was given, if `export` is still in its run's folder."""
    if name is None or not name.startswith(_ALIAS):
        return name
    folder = export.rstrip("/") if storage.is_remote(export) else os.path.realpath(os.path.expanduser(export))
    try:
        return json.loads(storage.read_bytes(storage.join(posixpath.dirname(folder), PATHS_FILE)))[name]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{export} was trained against a model in a local folder, which only its run's folder names. "
            f"Set {setting} to that model."
        ) from None
