"""MPNet: RoBERTa with T5's relative bias beside its absolute positions."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, prefixed, select_head, single_stack
from trainer.hub.families import bert, roberta
from trainer.hub.files.config_checks import check_setting

# transformers hard-codes these, whatever the config says.
_POSITION_OFFSET = 2
_BUCKETS = 32
_REACH = 128
_ATTENTION_NAMES = {
    ".query": "attn.q",
    ".key": "attn.k",
    ".value": "attn.v",
    ".out": "attn.o",
    "_norm": "LayerNorm",
}
_BODY_NAMES = (
    bert.BODY_NAMES
    | prefixed("blocks.{}.attention", "encoder.layer.{}.attention.", _ATTENTION_NAMES)
    | {"relative": "encoder.relative_attention_bias"}
)


def describe(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "is_decoder", [False])
    body = replace(
        bert.stack(config),
        token_types=0,
        position_offset=_POSITION_OFFSET,
        positions_skip_padding=True,
        max_length=config.max_position_embeddings - _POSITION_OFFSET,
        relative_buckets=check_setting(config, "relative_attention_num_buckets", [_BUCKETS]),
        relative_max_distance=_REACH,
    )
    options = roberta.list_heads("MPNet", request, body, config.hidden_dropout_prob)
    return single_stack(config, body, "mpnet.", _BODY_NAMES, select_head(config, request, options))
