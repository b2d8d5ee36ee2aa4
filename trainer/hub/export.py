"""Writes a model as a Hugging Face folder."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.hub.files.json_files import write_json
from trainer.hub.files.lookup import EXTRA_WEIGHTS
from trainer.hub.files.shards import PendingTensor, write_file, write_weights
from trainer.hub.pretrained import EXPORT_FORMAT, FROM_BFLOAT16, NOTES_KEY
from trainer.hub.weights import StartingWeights
from trainer.layers.parameters import TOKEN_ROWS, is_adapter_weight
from trainer.models.transformer import AFTER_POOLING

_STALE_KEYS = ("torch_dtype", "_name_or_path", "_num_labels", "num_labels", "auto_map", "problem_type")


class Export:
    """A trained model's weights, under their Hugging Face names.

    `exact` has the float32 values by path, except those of weights that are frozen in half precision.
    """

    def __init__(self, weights: StartingWeights, exact: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self.architecture = architecture = weights.architecture
        self.exact = exact
        self.own_body = "body" in weights.model.own
        own_head = any(head.hidden for head in architecture.spec.heads.values())
        self.class_name = (
            architecture.class_name.split("For")[0] + "Model" if own_head else architecture.class_name
        )
        self.known: dict[str, str] = {}  # maps a weight's name in that class to our path
        self.extra: list[str] = []  # the paths of the weights that the class lacks
        for path in weights.model.parameters:
            if is_adapter_weight(path) or path.startswith(AFTER_POOLING):
                continue
            name = architecture.name_of(path)
            in_body = not path.startswith("heads.") or bool(
                name and architecture.prefix and name.startswith(architecture.prefix)
            )
            if name is None or self.own_body or (own_head and not in_body):
                self.extra.append(path)
            else:
                self.known[name] = path

    def _read_float32(self, path: str) -> np.ndarray:
        """Returns float32 values. A weight frozen in half precision is read again from the checkpoint."""
        if path in self.exact:
            return self.exact[path]
        return self.weights.value(self.weights.model.parameters[path])

    def _merge_lora(self, path: str, name: str | None) -> np.ndarray:
        model = self.weights.model
        value = self._read_float32(path)
        module = path.removesuffix("weight")
        if model.tuning.lora and f"{module}lora_a" in model.parameters:
            change = self._read_float32(f"{module}lora_b") @ self._read_float32(f"{module}lora_a")
            value = value + np.float32(model.tuning.lora.size_at(module).scale) * change
        if module + TOKEN_ROWS in model.parameters:
            value = value.copy()
            value[list(model.tuning.token_rows[module])] = self._read_float32(module + TOKEN_ROWS)
        return self._to_stored_layout(value, name)

    def _to_stored_layout(self, value: np.ndarray, name: str | None) -> np.ndarray:
        return np.atleast_2d(value.T) if name and self.architecture.is_transposed(name) else value

    def unmerged(self, path: str, name: str) -> np.ndarray:
        """Returns the weight without its LoRA update, in the layout that `name` is stored in."""
        return self._to_stored_layout(self._read_float32(path), name)

    def pending(self, path: str, name: str | None = None) -> PendingTensor:
        """Returns the weight with its LoRA update merged, in the layout that `name` is stored in."""
        size = self.weights.model.parameters[path].size
        return PendingTensor(4 * size, functools.partial(self._merge_lora, path, name))

    @property
    def unties_tables(self) -> bool:
        """Whether the output layer differs from the input table, though the source's config ties the two."""
        spec = self.architecture.spec
        # In T5, tie_word_embeddings also decides whether outputs are scaled, so it must not change.
        if "language" not in spec.heads or spec.decoder:
            return False
        return self.weights.source.config.tie_word_embeddings and not spec.heads["language"].tied

    def own_config(self, task_config: dict[str, Any], notes: dict[str, Any]) -> dict[str, Any]:
        """Returns the entries that the export's config.json adds to the checkpoint's."""
        origin = {FROM_BFLOAT16: True} if self.weights.source.from_bfloat16 else {}
        return task_config | {
            "architectures": [] if self.own_body else [self.class_name],
            "dtype": "float32",
            NOTES_KEY: {"format": EXPORT_FORMAT} | notes | origin,
        }

    def write_tokenizer(self, folder: Path) -> None:
        tokenizer = self.weights.source.tokenizer
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.save_pretrained(folder)


def write_model(
    folder: Path,
    weights: StartingWeights,
    task_config: dict[str, Any],
    notes: dict[str, Any],
    exact: Mapping[str, np.ndarray],
) -> list[str]:
    """Returns warnings for the user."""
    export = Export(weights, exact)
    known = {name: export.pending(path, name) for name, path in export.known.items()}
    known |= {name: PendingTensor(value.nbytes, value.view) for name, value in weights.carried.items()}
    if known:
        write_weights(folder, known)
    config = {key: value for key, value in weights.source.stored_config.items() if key not in _STALE_KEYS}
    if export.unties_tables:
        config["tie_word_embeddings"] = False
    write_json(folder / "config.json", config | export.own_config(task_config, notes))
    export.write_tokenizer(folder)
    if not export.extra:
        return []
    write_file(folder / EXTRA_WEIGHTS, {path: export.pending(path) for path in export.extra})
    body = "" if export.own_body else " transformers loads the body alone, with AutoModel."
    return [
        f"No Hugging Face class has this model's own layers, so their weights are in {EXTRA_WEIGHTS}. "
        f"This trainer's modes load the whole model.{body}"
    ]
