"""Opens a PEFT adapter: its settings and tensors. Refuses LoRA variants that are not implemented."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainer import storage
from trainer.config.value_types import number, whole_number
from trainer.errors import UserError
from trainer.hub.adapters.experts import from_peft_names
from trainer.hub.files.config_checks import MAX_VOCABULARY, check_stored_config
from trainer.hub.files.download import download
from trainer.hub.files.json_files import check_types, read_json_object
from trainer.hub.files.lookup import DESCRIPTIONS, EXTRA_WEIGHTS, is_on_hub
from trainer.hub.files.tensors import Tensors, open_tensors
from trainer.hub.head_classes import PEFT_TASK_TYPES
from trainer.storage.checksums import file_digest

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
NOTES = "trainer_notes.json"  # the labels and the like, for which PEFT's files have no place
NOTES_FORMAT = 1
PREFIX = "base_model.model."
REMEDY = "Merge it with PEFT, and set Model.name to the result."
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"  # Despite that name, it holds the rows themselves.

_RANK: Any = whole_number(1, 2**16)
_ALPHA: Any = number(-1e9, 1e9)
_NAMES = str | list[str] | None
_INDEX: Any = whole_number(0, MAX_VOCABULARY)
# The settings that we implement. An unknown one is refused if it is on, as it may be a new LoRA variant.
_IMPLEMENTED = {
    "r": _RANK,
    "rank_pattern": dict[str, _RANK] | None,
    "lora_alpha": _ALPHA,
    "alpha_pattern": dict[str, _ALPHA] | None,
    "lora_dropout": number(0, 1),
    "use_rslora": bool | None,
    "task_type": str | None,
    "target_modules": _NAMES,
    "target_parameters": list[str] | None,
    "exclude_modules": _NAMES,
    "layers_to_transform": _INDEX | list[_INDEX] | None,
    "layers_pattern": _NAMES,
    "modules_to_save": list[str] | None,
    "trainable_token_indices": list[_INDEX] | dict[str, list[_INDEX]] | None,
    "base_model_name_or_path": str | None,
    "revision": str | None,
}
_IMPLIED_BY_TENSORS = ("fan_in_fan_out", "ensure_weight_tying")
_WITHOUT_EFFECT = (
    *("inference_mode", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
)
_UNSLOTH_PREFIX = "unsloth_"  # Unsloth records how it trained under such keys, and PEFT ignores them.
_NOTES_TYPES = {
    "format": whole_number(1, 2**31),
    "config": dict,
    "generation": dict | None,
    "tensors": list[str],
    "base_checksums": dict[str, str],
    "base_config": dict,
    "base_quantization": Literal["nf4"] | None,
}
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],  # the others change the base model
}
_VARIANTS = {"use_dora": "DoRA", "use_qalora": "QA-LoRA", "alora_invocation_tokens": "activated LoRA"}


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    settings: dict[str, Any]
    notes: dict[str, Any]  # empty unless this trainer wrote it
    tensors: Tensors = field(repr=False)  # by their names in the model that PEFT wraps

    @functools.cached_property
    def digest(self) -> str:
        return file_digest(self.folder / WEIGHTS)

    @property
    def head_kind(self) -> str | None:
        task_type = self.settings.get("task_type")
        return next((kind for kind, each in PEFT_TASK_TYPES.items() if each == task_type), None)

    def base_revision(self, model_name: str | None) -> str | None:
        """The hub revision that it was trained on, if `model_name` is the base that it names."""
        is_its_base = model_name == self.settings.get("base_model_name_or_path")
        return self.settings.get("revision") if is_its_base else None

    @property
    def base_quantization(self) -> Literal["nf4"] | None:
        """The Model.quantization that it was trained with, if its base is not stored in 4 bits."""
        return self.notes.get("base_quantization")

    @property
    def modules(self) -> list[str]:
        """The names of the modules that have LoRA matrices."""
        matrices = filter(is_lora_matrix, self.tensors)
        return list(dict.fromkeys(name.rpartition(".lora_")[0] for name in matrices))


def mismatch_error(adapter: Adapter, base_name: str, cause: str) -> UserError:
    trained_on = adapter.settings.get("base_model_name_or_path")
    hint = f" It was trained on {trained_on}." if trained_on else ""
    return UserError(f"The adapter {adapter.name} does not fit {base_name}: {cause}.{hint}")


def is_lora_matrix(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def commit_of_adapter(name: str, revision: str | None) -> str | None:
    """Resolves a hub adapter's revision to a commit. Returns None for a folder."""
    return _locate(name, revision).name if is_on_hub(name) else None


def _locate(name: str, revision: str | None) -> Path:
    if is_on_hub(name):
        return download(name, revision or None, [*DESCRIPTIONS, WEIGHTS, EXTRA_WEIGHTS], first=CONFIG)
    folder = name if storage.is_remote(name) else str(Path(name).expanduser())
    if not storage.exists(storage.join(folder, CONFIG)):
        raise UserError(f"{name} has no {CONFIG}. Name an adapter's folder, such as a run's adapter/.")
    return storage.local_copy(folder)


def _refuse_variants(name: str, settings: dict[str, Any]) -> None:
    for key, allowed in _ALLOWED.items():
        if settings.get(key, allowed[0]) not in allowed:
            raise UserError(
                f"The adapter {name} has {key}={settings[key]!r}, which is not supported. "
                f"Supported: {', '.join(map(repr, allowed))}."
            )
    known = (*_IMPLEMENTED, *_ALLOWED, *_IMPLIED_BY_TENSORS, *_WITHOUT_EFFECT)
    for key, value in settings.items():
        if value and key not in known and not key.startswith(_UNSLOTH_PREFIX):
            variant = f" ({_VARIANTS[key]})" if key in _VARIANTS else ""
            raise UserError(
                f"The adapter {name} has {key}={value!r:.80}{variant}, which is not supported. "
                f"Supported: plain and rank-stabilised LoRA. {REMEDY}"
            )


def _read_notes(name: str, path: Path) -> dict[str, Any]:
    notes = read_json_object(path) if path.exists() else {}
    check_types(notes, _NOTES_TYPES, str(path))
    if notes.get("format", NOTES_FORMAT) > NOTES_FORMAT:
        raise UserError(f"{name} was written by a newer trainer. Upgrade to load it.")
    check_stored_config(notes.get("config", {}), str(path))
    return notes


def unwrap_name(stored_name: str) -> str:
    """Removes PEFT's wrapper modules from a tensor's name."""
    wrappers = r"\.(token_adapter\.base_layer|base_layer|modules_to_save)\."
    return re.sub(wrappers, ".", stored_name.removeprefix(PREFIX))


def open_adapter(name: str, revision: str | None = None) -> Adapter:
    """`revision` is the adapter's own branch, tag or commit on the hub. A folder ignores it."""
    folder = _locate(name, revision)
    settings = read_json_object(folder / CONFIG)
    _refuse_variants(name, settings)
    check_types(settings, _IMPLEMENTED, str(folder / CONFIG))
    if not (folder / WEIGHTS).exists():
        raise UserError(
            f"{name} has no {WEIGHTS}. Pickled weights (adapter_model.bin) are never read, as they can "
            "run code: load and save the adapter once with PEFT to convert it."
        )
    notes = _read_notes(name, folder / NOTES)
    stored = open_tensors([folder / WEIGHTS, *folder.glob(EXTRA_WEIGHTS)])
    stored = from_peft_names(stored, settings.get("target_parameters") or [])
    # PEFT may store a saved module's original too, but never runs it.
    tensors = {unwrap_name(key): tensor for key, tensor in stored.items() if ".original_module." not in key}
    if lost := [each for each in notes.get("tensors", []) if each not in tensors]:
        raise UserError(f"The adapter {name} lacks {lost[0]}, which it was written with. Copy it again.")
    return Adapter(name, folder, settings, notes, tensors)
