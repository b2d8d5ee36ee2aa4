"""Refuses a config.json with impossible or unsupported values, before anything is built from it."""

import dataclasses
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Field

from trainer.config.value_types import whole_number
from trainer.errors import UserError
from trainer.hub.files.json_files import check_types
from trainer.layers.activations import ACTIVATIONS
from trainer.models.spec import ModelSpec

NOTES_KEY = "tf_trainer"  # the section of config.json that only this trainer reads
NESTED_CONFIGS = ("encoder", "decoder", "text_config")
MAX_LABELS = 2**19
MAX_VOCABULARY = 2**23
_MAX_LAYERS = 512
_MAX_EXPERTS = 4096
_MAX_WIDTH = 2**16
_MAX_INNER_WIDTH = 2**20
_MAX_HEAD_SIZE = 4096
_MAX_DISTANCE = 2**20  # Relative positions are looked up in an array that is twice as long.
_MAX_INT32 = 2**31 - 1

_LAYER_KEYS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    *("encoder_layers", "decoder_layers"),
)
_HEAD_KEYS = (
    *("num_attention_heads", "n_head", "n_heads", "num_heads"),
    *("encoder_attention_heads", "decoder_attention_heads"),
)
_WIDTH_KEYS = ("hidden_size", "n_embd", "dim", "d_model", "d_kv")
_OPTIONAL_WIDTH_KEYS = ("head_dim", "num_key_value_heads", "embedding_size")
_INNER_WIDTH_KEYS = ("intermediate_size", "hidden_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim")
_TOKEN_ID: Any = whole_number(-_MAX_INT32, _MAX_INT32)
_LABEL_NAMES = Annotated[
    dict, Field(description=f"an object of up to {MAX_LABELS:,} names", max_length=MAX_LABELS)
]
_CONFIG_TYPES = {
    **dict.fromkeys(_LAYER_KEYS, whole_number(1, _MAX_LAYERS)),
    **dict.fromkeys((*_HEAD_KEYS, *_WIDTH_KEYS), whole_number(1, _MAX_WIDTH)),
    **dict.fromkeys(_OPTIONAL_WIDTH_KEYS, whole_number(1, _MAX_WIDTH) | None),
    **dict.fromkeys(_INNER_WIDTH_KEYS, whole_number(1, _MAX_INNER_WIDTH)),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), whole_number(1, _MAX_INT32)),
    **dict.fromkeys(("num_labels", "_num_labels"), whole_number(0, MAX_LABELS) | None),
    **dict.fromkeys(("bos_token_id", "pad_token_id", "decoder_start_token_id"), _TOKEN_ID | None),
    **dict.fromkeys((*NESTED_CONFIGS, NOTES_KEY), dict),
    "num_decoder_layers": whole_number(1, _MAX_LAYERS) | None,
    "n_inner": whole_number(1, _MAX_INNER_WIDTH) | None,
    "vocab_size": whole_number(1, MAX_VOCABULARY),
    "type_vocab_size": whole_number(0, _MAX_WIDTH),
    "sliding_window": whole_number(0, _MAX_INT32) | None,
    "local_attention": whole_number(1, _MAX_INT32),
    "relative_attention_num_buckets": whole_number(4, _MAX_DISTANCE),
    "relative_attention_max_distance": whole_number(1, _MAX_DISTANCE),
    "eos_token_id": _TOKEN_ID | list[_TOKEN_ID] | None,
    "model_type": str,
    "architectures": list[str] | None,
    "id2label": _LABEL_NAMES | None,
    "label2id": dict | None,
    "quantization_config": dict | None,
}
_NOTES_TYPES = {
    "format": whole_number(1, _MAX_INT32),
    "task": str,
    "max_length": whole_number(1, _MAX_INT32),
    "prefix": str,
    "head_hidden_size": whole_number(1, _MAX_WIDTH) | None,
    "settings": dict,
    "adapters": list[str],
    "trained_since_merge": bool,
    "reference": dict | None,
}


def check_stored_config(config: dict[str, Any], where: str) -> None:
    check_types(config, _CONFIG_TYPES, where)
    check_types(config.get(NOTES_KEY, {}), _NOTES_TYPES, f'{where}, under "{NOTES_KEY}",')
    for half in NESTED_CONFIGS:
        if half in config:
            check_stored_config(config[half], f'{where}, under "{half}",')


def check_setting(config: Any, setting: str, allowed: Collection[Any]) -> Any:
    """Returns the config's value, or the first allowed one if it has none. Refuses any other value."""
    value = getattr(config, setting, None)
    if value is not None and value not in allowed:
        raise UserError(
            f"This {config.model_type} checkpoint's config.json has {setting}={value!r}, which is not "
            f"supported. Supported: {', '.join(map(repr, allowed))}."
        )
    return next(iter(allowed)) if value is None else value


def read_activation(config: Any, setting: str) -> str:
    return check_setting(config, setting, ACTIVATIONS)


def _check_numbers(value: Any, field: str, where: str) -> None:
    """No number in a spec is negative, and every rate of dropout is below 1."""
    if dataclasses.is_dataclass(value):
        for name, part in vars(value).items():
            _check_numbers(part, name, where)
    elif isinstance(value, tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            _check_numbers(part, field, where)
    elif isinstance(value, int | float):
        limit = 1 if field.endswith("dropout") else _MAX_INT32 + 1
        if not 0 <= value < limit:
            raise UserError(f"{where} gives {field} the value {value}, which no model can have.")


def check_spec(spec: ModelSpec, where: str) -> None:
    """Checks values that depend on several settings, or whose setting each family names differently."""
    has_rotary = any(layer_type.rotary for stack in spec.stacks for layer_type in stack.layer_types)
    for block in dict.fromkeys(block for stack in spec.stacks for block in stack.blocks):
        if (net := block.delta_net) and (
            not all(1 <= size <= _MAX_HEAD_SIZE for size in vars(net).values())
            or net.value_heads % net.key_heads
            or net.filter_size < 2
        ):
            raise UserError(f"{where} has linear attention of sizes that no model can have: {net}.")
        if (experts := block.experts) and not (
            1 <= experts.per_token <= experts.count <= _MAX_EXPERTS and 1 <= experts.size <= _MAX_INNER_WIDTH
        ):
            raise UserError(f"{where} has experts of sizes that no model can have: {experts}.")
        if not 1 <= block.head_dim <= _MAX_HEAD_SIZE or block.num_heads % block.num_kv_heads:
            raise UserError(
                f"{where} has {block.num_heads} attention heads of size {block.head_dim} and "
                f"{block.num_kv_heads} key-value heads, which no model can have."
            )
        if block.head_dim % 2 and has_rotary:
            raise UserError(f"{where} has heads of size {block.head_dim}. Rotary positions need an even one.")
        if block.distances and max(block.distances.span, block.distances.max_distance or 0) > _MAX_DISTANCE:
            raise UserError(f"{where} has relative positions that reach beyond {_MAX_DISTANCE:,} tokens.")
    _check_numbers(spec, "", where)
