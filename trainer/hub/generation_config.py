"""Merges the user's Generation settings with the checkpoint's generation_config.json."""

from typing import Any

from trainer import config
from trainer.config.settings import Share
from trainer.config.value_types import number, whole_number
from trainer.errors import UserError
from trainer.hub.files.config_checks import MAX_VOCABULARY
from trainer.hub.files.json_files import check_types
from trainer.hub.pretrained import Pretrained
from trainer.models.generation.logits import GenerationConfig

DEFAULT_NEW_TOKENS = 512

# Settings that would change the text, with the values at which they do nothing.
_UNSUPPORTED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "min_p": 0,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "stop_strings": None,
    "suppress_tokens": None,
    "typical_p": 1,
}
_RENAMED = {"beams": "num_beams"}
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_KEPT = (
    "do_sample",
    "early_stopping",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "max_length",
    "min_length",
)


def check_stored_settings(source: Pretrained) -> None:
    any_id: Any = whole_number(-1, MAX_VOCABULARY)
    forced_id: Any = whole_number(0, getattr(source.config, "vocab_size", MAX_VOCABULARY) - 1)
    types = {
        **dict.fromkeys(("max_length", "max_new_tokens"), whole_number(1, 2**31 - 1)),
        **dict.fromkeys(("min_length", "min_new_tokens", "top_k"), whole_number(0, 2**31 - 1)),
        "eos_token_id": any_id | list[any_id],
        "decoder_start_token_id": any_id,
        "forced_bos_token_id": forced_id,
        "forced_eos_token_id": forced_id | list[forced_id],
        "num_beams": whole_number(1, 2**16),
        "no_repeat_ngram_size": whole_number(0, 2**16),
        "temperature": number(0, 1e6),
        "top_p": Share,
        "repetition_penalty": number(1e-6, 1e6),
        "length_penalty": number(-1e6, 1e6),
        "do_sample": bool,
    }
    stated = {name: value for name, value in source.generation.items() if value is not None}
    check_types(stated, types, f"The generation config of {source.name}")


def merge_settings(source: Pretrained, chosen: config.Generation) -> dict[str, Any]:
    """Returns the settings in effect, with the keys of a generation_config.json."""
    asked = {_RENAMED.get(name, name): value for name, value in vars(chosen).items()}
    settings = {name: getattr(source.config, name, None) for name in _IDS}
    if settings["eos_token_id"] is None:
        end = source.tokenizer.eos_token_id
        settings["eos_token_id"] = source.tokenizer.sep_token_id if end is None else end
    if settings["decoder_start_token_id"] is None and source.config.is_encoder_decoder:
        start = source.tokenizer.cls_token_id
        settings["decoder_start_token_id"] = settings["pad_token_id"] if start is None else start
    for name in (*_IDS, *_KEPT, *asked, *_UNSUPPORTED):
        if source.generation.get(name) is not None:
            settings[name] = source.generation[name]
    if chosen.min_new_tokens is not None:
        settings.pop("min_length", None)
    if chosen.temperature is not None or chosen.top_k or chosen.top_p is not None:
        settings["do_sample"] = chosen.temperature != 0
    elif (chosen.beams or 1) > 1:
        settings["do_sample"] = False
    settings |= {name: value for name, value in asked.items() if value is not None}
    dropped = () if settings.get("do_sample") else ("temperature", "top_k", "top_p")
    return {name: value for name, value in settings.items() if value is not None and name not in dropped}


def _ids(value: int | list[int] | None) -> tuple[int, ...]:
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)


def with_trained_ids(settings: dict[str, Any], taught: list[int], pad_id: int | None) -> dict[str, Any]:
    """Makes generation stop at the end tokens used in training, and pad with the tokenizer's token.

    A base model that was given a chat tokenizer, for one, names other tokens in its config.
    """
    stored = end_ids(settings)
    updated = dict(settings)
    if not set(taught) <= set(stored):
        updated["eos_token_id"] = list(dict.fromkeys([*taught, *stored]))
    if pad_id is not None:
        updated["pad_token_id"] = pad_id
    return updated


def config_ids(source: Pretrained, settings: dict[str, Any], end_id: int) -> dict[str, int]:
    """Returns token ids for an export's config.json, where other programs look for them."""
    shared = ("pad_token_id", "decoder_start_token_id")
    ids: dict[str, int] = {name: settings[name] for name in shared if name in settings}
    if end_id not in _ids(getattr(source.config, "eos_token_id", None)):
        ids["eos_token_id"] = end_id
    return ids


def end_ids(settings: dict[str, Any]) -> tuple[int, ...]:
    return _ids(settings.get("eos_token_id"))


def _stated_new_tokens(settings: dict[str, Any]) -> int | None:
    # max_length includes the decoder's start token. In a causal LM it includes the prompt, so it is ignored.
    length = settings.get("max_length") if "decoder_start_token_id" in settings else None
    return settings.get("max_new_tokens", length - 1 if length else None)


def with_new_tokens(settings: dict[str, Any], positions: int | None, needed: int) -> dict[str, Any]:
    """Sets a generation length: the stated one or the default, raised to at least `needed` tokens."""
    stated = _stated_new_tokens(settings)
    if stated and stated >= needed:
        return settings
    usual = min(DEFAULT_NEW_TOKENS, positions or DEFAULT_NEW_TOKENS)
    others = {name: value for name, value in settings.items() if name != "max_length"}
    return others | {"max_new_tokens": max(stated or usual, needed)}


def parse_settings(settings: dict[str, Any], seed: int) -> GenerationConfig:
    for name, idle in _UNSUPPORTED.items():
        if settings.get(name) not in (None, idle, []):
            raise UserError(
                f"The checkpoint's generation settings have {name}={settings[name]!r}, which is not "
                "supported. Remove it from generation_config.json in a copy of the model."
            )
    samples = settings.get("do_sample", False)
    beams = settings.get("num_beams", 1)
    if samples and beams > 1:
        raise UserError("Beams cannot be sampled. Set Generation.beams=1 or Generation.temperature=0.")
    return GenerationConfig(
        max_new_tokens=_stated_new_tokens(settings) or DEFAULT_NEW_TOKENS,
        end_ids=end_ids(settings),
        start_id=settings.get("decoder_start_token_id", 0),
        min_new_tokens=settings.get("min_new_tokens", 0),
        min_length=settings.get("min_length", 0),
        beams=beams,
        temperature=settings.get("temperature", 1.0) if samples else 0.0,
        top_k=settings.get("top_k", 50),
        top_p=settings.get("top_p", 1.0),
        repetition_penalty=settings.get("repetition_penalty", 1.0),
        length_penalty=settings.get("length_penalty", 1.0),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size", 0),
        early_stopping=settings.get("early_stopping", False),
        forced_first_id=settings.get("forced_bos_token_id"),
        forced_last_ids=_ids(settings.get("forced_eos_token_id")),
        seed=seed,
    )
