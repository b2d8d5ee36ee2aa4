"""Checkpoints with a vision or an audio tower. We run their text model, and export the rest untouched."""

import copy
from dataclasses import replace
from typing import Any

from trainer.errors import UserError
from trainer.hub.architecture import Architecture
from trainer.hub.head_classes import head_kind_of_class

# For each such model type, the start of its classes' names, and the heads that transformers has for it.
WITH_TOWERS = {
    "gemma3": ("Gemma3", ("causal_lm", "classification")),
    "gemma4": ("Gemma4", ("causal_lm",)),
    "qwen3_5": ("Qwen3_5", ("causal_lm", "classification", "tagging")),
    "qwen3_5_moe": ("Qwen3_5Moe", ("causal_lm",)),
}
TEXT_CONFIG = "text_config"
PROCESSOR_FILES = (
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    "chat_template.json",
)
_TOWER_WEIGHTS = r"(^|\.)(vision_tower|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio)\."
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_PREFIX = "model.language_model."
# Gemma 3's files have the first, AutoModel's class the second, and the text model alone the third.
_OTHER_PREFIXES = ("language_model.model.", "language_model.", "model.")


def text_config(whole: Any, stored: dict[str, Any]) -> Any:
    """The text model's config, with the settings that the outer class takes from its own."""
    config = copy.deepcopy(whole.text_config)
    for name in ("id2label", "label2id", "problem_type"):
        setattr(config, name, getattr(whole, name))
    if "tie_word_embeddings" in stored or "tie_word_embeddings" not in (stored.get(TEXT_CONFIG) or {}):
        config.tie_word_embeddings = whole.tie_word_embeddings
    for name in _TOKEN_IDS:
        if stored.get(name) is not None:
            setattr(config, name, stored[name])
    if whole.model_type == "gemma3":  # Its outer class caps no logits.
        config.final_logit_softcapping = None
    return config


def with_towers(text: Architecture, model_type: str) -> Architecture:
    """Moves a text model's architecture into the class that has the towers too."""
    family, kinds = WITH_TOWERS[model_type]
    kind = head_kind_of_class(text.class_name)
    if kind and kind not in kinds:
        raise UserError(f"A {model_type} model cannot be used for {kind}. Its tasks are: {', '.join(kinds)}.")
    head = text.class_name.partition("For")[2].replace("CausalLM", "ConditionalGeneration")
    names = {
        path: _PREFIX + text.unprefixed(name) if path.startswith("body.") else name
        for path, name in text.names.items()
    }
    return replace(
        text,
        class_name=f"{family}For{head}" if head else f"{family}Model",
        prefix=_PREFIX,
        prefixes=_OTHER_PREFIXES,
        bare_prefix="language_model.",
        names=names,
        untouched="|".join(filter(None, [_TOWER_WEIGHTS, text.untouched])),
    )


def without_towers(text: Architecture) -> Architecture:
    if text.class_name == "Qwen3_5TextForTokenClassification":
        raise UserError(
            "transformers can tag with Qwen3.5 only if it has its vision tower. Use such a checkpoint."
        )
    # transformers keeps the names that a text model had beside its tower, when it saves that model alone.
    return replace(text, prefixes=(*text.prefixes, _PREFIX)) if text.prefix == "model." else text


def exported_config(config: dict[str, Any]) -> dict[str, Any]:
    """transformers reads the token ids from the text model's config, and each part's type from its own."""
    parts = {
        key: {name: value for name, value in part.items() if name not in ("dtype", "torch_dtype")}
        for key, part in config.items()
        if key in (TEXT_CONFIG, "vision_config", "audio_config") and part
    }
    ids = {name: config[name] for name in _TOKEN_IDS if config.get(name) is not None}
    text = parts.get(TEXT_CONFIG, {})
    tying = {name: text[name] for name in ["tie_word_embeddings"] if name in text}
    return tying | config | parts | {TEXT_CONFIG: text | ids}
