"""Reads and writes the settings that sentence-transformers stores with a CrossEncoder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.errors import UserError
from trainer.hub.files.json_files import read_json
from trainer.hub.pretrained import Pretrained
from trainer.hub.sentence_transformers.modules import MODEL_CONFIG, MODULES_FILE

SIGMOID = "torch.nn.modules.activation.Sigmoid"
IDENTITY = "torch.nn.modules.linear.Identity"
_TEXT_CONFIG = "sentence_bert_config.json"
# The activation's key in config.json: a section in that library's releases 4 and 5, and a flat key before.
_SECTION = "sentence_transformers"
_FLAT_KEY = "sbert_ce_default_activation_function"
_TEMPLATE = "a chat template"
_NO_LIMIT = 2**31  # a tokenizer with no limit states a number beyond this


@dataclass(frozen=True)
class CrossEncoder:
    activation: str  # the PyTorch class that turns a logit into the score
    max_length: int | None = None
    prompt: str = ""  # goes before the first text
    unsupported: list[str] = field(default_factory=list)  # features that we lack, worded for a message
    stored_files: dict[str, Any] = field(default_factory=dict)

    def exported_files(self, activation: str, max_length: int) -> dict[str, Any]:
        """The checkpoint's own files, with the settings that training has changed."""
        if self.unsupported or not self.stored_files:
            return {}
        files = dict(self.stored_files)
        files[MODEL_CONFIG] = files[MODEL_CONFIG] | {"activation_fn": activation}
        if "max_seq_length" in files.get(_TEXT_CONFIG, {}):
            files[_TEXT_CONFIG] = files[_TEXT_CONFIG] | {"max_seq_length": max_length}
        return files


def is_saved_cross_encoder(folder: Path) -> bool:
    if not (folder / MODULES_FILE).exists() or not (folder / MODEL_CONFIG).exists():
        return False
    config = read_json(folder / MODEL_CONFIG)
    return isinstance(config, dict) and config.get("model_type") == "CrossEncoder"


def describe_activation(source: Pretrained, activation: str) -> dict[str, Any]:
    """The entries for an export's config.json."""
    entries: dict[str, Any] = {_SECTION: {"activation_fn": activation}}
    if _FLAT_KEY in source.stored_config:
        entries[_FLAT_KEY] = activation
    return entries


def read_cross_encoder(source: Pretrained) -> CrossEncoder | None:
    """Returns None unless the checkpoint declares that it is a CrossEncoder."""
    try:
        return _read_settings(source)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"The sentence-transformers settings of {source.name} are not valid: {error!r}. "
            "Download or save the model again."
        ) from error


def _read_settings(source: Pretrained) -> CrossEncoder | None:
    config = source.stored_config
    activation = (config.get(_SECTION) or {}).get("activation_fn") or config.get(_FLAT_KEY)
    stated = source.tokenizer.model_max_length
    max_length = int(stated) if stated < _NO_LIMIT else None
    folder = source.folder
    if folder is None or not is_saved_cross_encoder(folder):
        if not activation:
            return None
        unsupported = [_TEMPLATE] if source.tokenizer.chat_template else []
        return CrossEncoder(str(activation), source.notes.get("max_length", max_length), "", unsupported)
    names = (MODULES_FILE, MODEL_CONFIG, _TEXT_CONFIG)
    files: dict[str, Any] = {name: read_json(folder / name) for name in names if (folder / name).exists()}
    model = files[MODEL_CONFIG]
    max_length = files.get(_TEXT_CONFIG, {}).get("max_seq_length") or max_length
    # These files are the base model's, so the notes of an adapter trained here take precedence.
    if source.adapter_files and "head" in source.notes:
        max_length = source.notes.get("max_length", max_length)
        activation = IDENTITY if config.get("problem_type") else activation
    else:
        activation = model.get("activation_fn") or activation
    kinds = [module["type"].rpartition(".")[2] for module in files[MODULES_FILE]]
    unsupported = [f"the module {kind}" for kind in kinds if kind != "Transformer"]
    if "message" in (files.get(_TEXT_CONFIG, {}).get("modality_config") or ()):
        unsupported.append(_TEMPLATE)
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name"))
    return CrossEncoder(
        activation=str(activation or SIGMOID),
        max_length=max_length and int(max_length),
        prompt=str(prompt) if prompt and not unsupported else "",
        unsupported=unsupported,
        stored_files=files,
    )
