"""An adapter as the user named it: its settings and tensors. Variants that we lack are refused."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.data.cache import file_digest
from trainer.errors import UserError
from trainer.hub.download import download
from trainer.hub.files import DESCRIPTIONS, EXTRA_WEIGHTS, read_json
from trainer.hub.tensors import Tensors, open_tensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
NOTES = "trainer_notes.json"  # the labels and the like, for which PEFT's files have no place
NOTES_FORMAT = 1
PREFIX = "base_model.model."
REMEDY = "Merge it with PEFT, and set Model.name to the result."

# Any other setting is refused if it is switched on, so that PEFT's next variant is too.
_FOLLOWED = (
    "peft_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "task_type",
    "bias",
    "init_lora_weights",
)
_SHOWN_BY_THE_TENSORS = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("fan_in_fan_out", "ensure_weight_tying"),
)
_WITHOUT_EFFECT = (
    *("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
)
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
    digest: str
    tensors: Tensors = field(repr=False)  # by their names in the model that PEFT wraps

    @property
    def rank(self) -> int:
        return self.settings.get("r", 8)

    @property
    def scale(self) -> float:
        return self.settings.get("lora_alpha", 8) / self.rank ** (
            0.5 if self.settings.get("use_rslora") else 1
        )

    @property
    def modules(self) -> list[str]:
        """Those that it adapts."""
        return list(dict.fromkeys(name.rpartition(".lora_")[0] for name in self.tensors if is_factor(name)))


def is_factor(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def _locate(name: str) -> Path:
    is_folder = storage.is_remote(name) or Path(name).expanduser().exists()
    if not is_folder:
        return download(name, None, [*DESCRIPTIONS, WEIGHTS, EXTRA_WEIGHTS], first=CONFIG)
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
    for key, value in settings.items():
        if value and key not in (*_FOLLOWED, *_SHOWN_BY_THE_TENSORS, *_WITHOUT_EFFECT):
            variant = f" ({_VARIANTS[key]})" if key in _VARIANTS else ""
            raise UserError(
                f"The adapter {name} has {key}={value!r}{variant}, which is not supported. "
                f"Supported: plain and rank-stabilised LoRA, of one rank. {REMEDY}"
            )


def open_adapter(name: str) -> Adapter:
    folder = _locate(name)
    settings = read_json(folder / CONFIG)
    _refuse_variants(name, settings)
    if not (folder / WEIGHTS).exists():
        raise UserError(
            f"{name} has no {WEIGHTS}. Pickled weights (adapter_model.bin) are never read, as they can "
            "run code: load and save the adapter once with PEFT to convert it."
        )
    notes = read_json(folder / NOTES) if (folder / NOTES).exists() else {}
    if notes.get("format", NOTES_FORMAT) > NOTES_FORMAT:
        raise UserError(f"{name} was written by a newer trainer. Upgrade to load it.")
    stored = open_tensors([folder / WEIGHTS, *folder.glob(EXTRA_WEIGHTS)])
    tensors = {re.sub(r"\.base_layer\.", ".", key.removeprefix(PREFIX)): read for key, read in stored.items()}
    return Adapter(name, folder, settings, notes, file_digest(folder / WEIGHTS), tensors)
