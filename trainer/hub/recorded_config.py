"""Detects that a base or a reference model's config has changed, though its weights are the same."""

import dataclasses
from typing import Any

from trainer.hub.architecture import HeadRequest
from trainer.hub.files.config_checks import NOTES_KEY, check_stored_config
from trainer.hub.local_paths import without_path_keys
from trainer.hub.pretrained import Pretrained
from trainer.models.spec import ModelSpec, with_dropout

_HEAD_KEYS = (NOTES_KEY, "id2label", "label2id")


def record_config(source: Pretrained) -> dict[str, Any]:
    kept = {key: value for key, value in source.stored_config.items() if key not in _HEAD_KEYS}
    return without_path_keys(kept)


def _describe_body(source: Pretrained) -> ModelSpec:
    return with_dropout(source.architecture(HeadRequest("none")).spec, 0.0)


def matches_config(source: Pretrained, recorded: dict[str, Any], where: str) -> bool:
    """Compares the specs that the configs give, since transformers can write one config in many ways."""
    check_stored_config(recorded, where)
    return _describe_body(dataclasses.replace(source, stored_config=recorded)) == _describe_body(source)
