"""Writes a model as a Hugging Face folder."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.hub.files import EXTRA_WEIGHTS
from trainer.hub.pretrained import EXPORT_FORMAT, NOTES_KEY
from trainer.hub.weight_files import Pending, write_file, write_weights
from trainer.hub.weights import StartingWeights
from trainer.layers.parameters import snapshot

_STALE_KEYS = ("torch_dtype", "_name_or_path", "_num_labels", "num_labels", "auto_map", "problem_type")


def _exact(weights: StartingWeights, path: str, gathered: Mapping[str, np.ndarray]) -> np.ndarray:
    """A float32 weight. One that is frozen in half precision comes from the source, unrounded."""
    parameter = weights.model.parameters[path]
    if path in gathered:
        return gathered[path]
    is_exact = path in weights.stored and parameter.variable.dtype.name == "float32"
    return snapshot(parameter.variable) if parameter.trains or is_exact else weights.value(parameter)


def _merged(weights: StartingWeights, path: str, gathered: Mapping[str, np.ndarray]) -> np.ndarray:
    model = weights.model
    value = _exact(weights, path, gathered)
    module = path.removesuffix("weight")
    if module + "lora_a" not in model.parameters:
        return value
    change = _exact(weights, module + "lora_b", gathered) @ _exact(weights, module + "lora_a", gathered)
    return value + np.float32(model.tuning.lora_scale) * change


def write_model(
    folder: Path,
    weights: StartingWeights,
    task_config: dict[str, Any],
    notes: dict[str, Any],
    gathered: Mapping[str, np.ndarray] | None = None,
) -> list[str]:
    """Returns what a user should know about the export. `gathered` has a sharded run's weights by path."""
    source = weights.source
    architecture = weights.architecture
    own_head = any(head.hidden for head in architecture.spec.heads.values())
    own_body = "body" in weights.model.own

    def value_of(path: str, name: str | None = None) -> np.ndarray:
        value = _merged(weights, path, gathered or {})
        return np.atleast_2d(value.T) if name and architecture.is_transposed(name) else value

    known = {}
    extra = {}
    for path, parameter in weights.model.parameters.items():
        if path.endswith((".lora_a", ".lora_b")):
            continue
        name = architecture.name_of(path)
        in_body = name is not None and bool(architecture.prefix) and name.startswith(architecture.prefix)
        if name is None or own_body or (own_head and not in_body):
            extra[path] = Pending(4 * parameter.size, functools.partial(value_of, path))
        else:
            known[name] = Pending(4 * parameter.size, functools.partial(value_of, path, name))
    known |= {name: Pending(value.nbytes, value.view) for name, value in weights.carried.items()}
    if known:
        write_weights(folder, known, may_split=gathered is not None)
    if extra:
        write_file(folder / EXTRA_WEIGHTS, extra)

    class_name = architecture.class_name.split("For")[0] + "Model" if own_head else architecture.class_name
    config = {key: value for key, value in source.stored_config.items() if key not in _STALE_KEYS}
    config |= task_config | {
        "architectures": [] if own_body else [class_name],
        "dtype": "float32",
        NOTES_KEY: {"format": EXPORT_FORMAT} | notes,
    }
    write_json(folder / "config.json", config)
    source.tokenizer.backend_tokenizer.no_truncation()
    source.tokenizer.save_pretrained(folder)
    if not extra:
        return []
    body = "" if own_body else " transformers loads the body alone, with AutoModel."
    return [
        f"No Hugging Face class has this model's own layers, so their weights are in {EXTRA_WEIGHTS}. "
        f"This trainer's modes load the whole model.{body}"
    ]


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
