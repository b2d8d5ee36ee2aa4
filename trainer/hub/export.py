"""Writes a model as a Hugging Face folder."""

import functools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.errors import UserError
from trainer.hub import towers
from trainer.hub.files.experts import lora_update, unstack_experts
from trainer.hub.files.json_files import write_json
from trainer.hub.files.lookup import EXTRA_WEIGHTS
from trainer.hub.files.shards import PendingTensor, write_file, write_weights
from trainer.hub.files.tensors import LazyTensor, StoredTensor
from trainer.hub.pretrained import EXPORT_DTYPE, EXPORT_FORMAT, FROM_BFLOAT16, NOTES_KEY
from trainer.hub.weights import StartingWeights
from trainer.layers.parameters import TOKEN_ROWS, is_adapter_weight
from trainer.models.spec import ModelSpec
from trainer.models.transformer import AFTER_POOLING
from trainer.parallel.full_tensors import FullTensor

_STALE_KEYS = (
    *("torch_dtype", "_name_or_path", "_num_labels", "num_labels", "auto_map", "problem_type"),
    "quantization_config",
)


def check_dtype(spec: ModelSpec, dtype: str) -> None:
    """transformers computes in the type that a model is stored in, so that type must suit the family."""
    if dtype == "float16" and spec.overflows_float16:
        raise UserError(
            "This model's activations overflow float16, so an export in that type would give NaNs. "
            'Set Export.dtype="bfloat16" or "float32".'
        )


class Export:
    """A trained model's weights, under their Hugging Face names. None is read before it is needed.

    `full_tensor` gives a weight as the devices hold it, and `dtype` is the type to write.
    """

    def __init__(self, weights: StartingWeights, full_tensor: FullTensor, dtype: str = "float32") -> None:
        self.weights = weights
        self.architecture = architecture = weights.architecture
        self.dtype = dtype
        self._full_tensor = full_tensor
        self._held_exactly = {each for each in weights.model.held if each.trains or each.dtype == tf.float32}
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
        """A frozen weight that the devices hold in fewer bits is read again from the checkpoint."""
        parameter = self.weights.model.parameters[path]
        return (
            self._full_tensor(parameter) if parameter in self._held_exactly else self.weights.value(parameter)
        )

    def _merge_lora(self, path: str) -> np.ndarray:
        model = self.weights.model
        value = self._read_float32(path)
        module = path.removesuffix("weight")
        if not (model.tuning.lora and f"{module}lora_a" in model.parameters):
            return value
        rank, scale = model.tuning.lora.size_at(module)
        merged = lora_update(
            self._read_float32(f"{module}lora_a"), self._read_float32(f"{module}lora_b"), rank
        )
        merged *= np.float32(scale)
        merged += value
        return merged

    def _trained_rows(self, path: str) -> dict[int, np.ndarray]:
        """The rows that were trained in a table that is otherwise frozen, by token id."""
        model = self.weights.model
        module = path.removesuffix("weight")
        if module + TOKEN_ROWS not in model.parameters:
            return {}
        return dict(
            zip(model.tuning.token_rows[module], self._read_float32(module + TOKEN_ROWS), strict=True)
        )

    def _pieces(self, path: str, name: str | None) -> Iterator[np.ndarray]:
        """Trained rows go between slices of their table, since a copy of it could take several GB."""
        value = self._to_stored_layout(self._merge_lora(path), name)
        start = 0
        for token, row in sorted(self._trained_rows(path).items()):
            yield value[start:token]
            yield row
            start = token + 1
        yield value[start:] if start else value  # A scalar cannot be sliced.

    def _to_stored_layout(self, value: np.ndarray, name: str | None) -> np.ndarray:
        return np.atleast_2d(value.T) if name and self.architecture.is_transposed(name) else value

    def unmerged(self, path: str, name: str) -> np.ndarray:
        """Returns the weight without its LoRA update, in the layout that `name` is stored in."""
        return self._to_stored_layout(self._read_float32(path), name)

    def rows(self, path: str, ids: list[int]) -> np.ndarray:
        """Returns a table's rows for these tokens, as they are after training."""
        table = self._read_float32(path)
        trained = self._trained_rows(path)
        return np.stack([trained.get(token, table[token]) for token in ids])

    def pending(self, path: str, name: str | None = None) -> PendingTensor:
        """Returns the weight with its LoRA update merged, in the layout that `name` is stored in."""
        placeholder = np.broadcast_to(False, self.weights.model.parameters[path].shape)
        shape = self._to_stored_layout(placeholder, name).shape
        return PendingTensor(shape, functools.partial(self._pieces, path, name))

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
        rounding = {} if self.dtype == "float32" else {EXPORT_DTYPE: self.dtype}
        return task_config | {
            "architectures": [] if self.own_body else [self.class_name],
            "dtype": self.dtype,
            NOTES_KEY: {"format": EXPORT_FORMAT} | notes | origin | rounding,
        }

    def write_tokenizer(self, folder: Path) -> None:
        tokenizer = self.weights.source.tokenizer
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.save_pretrained(folder)


def _copy_of(tensor: LazyTensor) -> PendingTensor:
    read = tensor.read_unchecked if isinstance(tensor, StoredTensor) else tensor
    return PendingTensor(tensor.shape, lambda: [read()])


def write_model(
    folder: Path,
    export: Export,
    task_config: dict[str, Any],
    notes: dict[str, Any],
    on_shard: Callable[[str], None] = lambda name: None,
) -> list[str]:
    """Returns warnings for the user. `on_shard` gets the name of each shard once it is complete."""
    weights = export.weights
    source = weights.source
    known = {name: export.pending(path, name) for name, path in export.known.items()}
    if source.has_towers:  # The text model's names must go with those of the towers.
        known = {weights.stored.get(export.known[name], name): each for name, each in known.items()}
    if experts := export.architecture.spec.body.experts:
        known = unstack_experts(known, source.stored_parts, experts.count)
    if known:
        known |= {name: _copy_of(source.tensors[name]) for name in weights.untouched}
    known |= {name: PendingTensor.of(value) for name, value in weights.carried.items()}
    if known:
        write_weights(folder, known, export.dtype, on_shard)
    config = {key: value for key, value in weights.source.stored_config.items() if key not in _STALE_KEYS}
    if export.unties_tables:
        config["tie_word_embeddings"] = False
    config |= export.own_config(task_config, notes)
    write_json(folder / "config.json", towers.exported_config(config) if source.has_towers else config)
    for name in towers.PROCESSOR_FILES if source.has_towers else ():
        if source.folder and (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)
    export.write_tokenizer(folder)
    if not export.extra:
        return []
    write_file(folder / EXTRA_WEIGHTS, {path: export.pending(path) for path in export.extra}, export.dtype)
    body = "" if export.own_body else " transformers loads the body alone, with AutoModel."
    return [
        f"No Hugging Face class has this model's own layers, so their weights are in {EXTRA_WEIGHTS}. "
        f"This trainer's modes load the whole model.{body}"
    ]
