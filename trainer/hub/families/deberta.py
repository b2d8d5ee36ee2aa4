"""DeBERTa-v2 and v3, which share a config: BERT with disentangled attention over relative positions."""

from dataclasses import replace
from typing import Any

from trainer.errors import UserError
from trainer.hub.architecture import Architecture, HeadRequest, Heads, prefixed, select_head, single_stack
from trainer.hub.families import bert
from trainer.hub.files.config_checks import check_setting, read_activation
from trainer.layers.spec import ConvolutionSpec, DisentangledSpec
from trainer.models.spec import HeadSpec, StackSpec

_PROJECTION_NAMES = {
    "query": "query_proj",
    "key": "key_proj",
    "value": "value_proj",
    "distances.query": "pos_query_proj",
    "distances.key": "pos_key_proj",
}
_BODY_NAMES = (
    bert.BODY_NAMES
    | prefixed("blocks.{}.attention.", "encoder.layer.{}.attention.self.", _PROJECTION_NAMES)
    | {
        "distances": "encoder.rel_embeddings",
        "distances.norm": "encoder.LayerNorm",
        "convolution": "encoder.conv.conv",
        "convolution.norm": "encoder.conv.LayerNorm",
    }
)
_NEWER_LANGUAGE_NAMES = prefixed(
    "language.", "lm_predictions.lm_head.", {"transform": "dense", "norm": "LayerNorm", "output.bias": "bias"}
)
# Published checkpoints keep these unused weights from pretraining.
_IGNORED = r"^(mask|lm)_predictions\.|\.position_embeddings\.|_embeddings\._weight$"


def _distances(config: Any, terms: list[str]) -> DisentangledSpec | None:
    if not (config.relative_attention and terms):
        return None
    furthest = (
        config.max_relative_positions if config.max_relative_positions > 0 else config.max_position_embeddings
    )
    buckets = getattr(config, "position_buckets", -1)
    return DisentangledSpec(
        span=buckets if buckets > 0 else furthest,
        max_distance=furthest if buckets > 0 else None,
        normed="layer_norm" in getattr(config, "norm_rel_ebd", "").lower(),
        for_queries="c2p" in terms,
        for_keys="p2c" in terms,
        own_projections=not getattr(config, "share_att_key", False),
        dropout=config.hidden_dropout_prob,
    )


def _convolution(config: Any) -> ConvolutionSpec | None:
    size = getattr(config, "conv_kernel_size", 0)
    if size <= 0:
        return None
    if size % 2 == 0:
        raise UserError(f"This checkpoint's config.json has conv_kernel_size={size}. Supported: odd sizes.")
    check_setting(config, "conv_groups", [1])
    function = read_activation(config, "conv_act") if hasattr(config, "conv_act") else "tanh"
    return ConvolutionSpec(size, function, config.hidden_dropout_prob)


def _stack(config: Any) -> StackSpec:
    check_setting(config, "is_decoder", [False])
    check_setting(config, "embedding_size", [config.hidden_size])
    body = bert.stack(config)
    head_dim = check_setting(config, "attention_head_size", [body.block.head_dim])
    terms = [term for term in ("c2p", "p2c") if term in (config.pos_att_type or [])]
    scale = (head_dim * (1 + len(terms))) ** -0.5
    return replace(
        body,
        block=replace(body.block, score_scale=scale, distances=_distances(config, terms)),
        learned_positions=config.position_biased_input,
        max_length=body.max_length if config.position_biased_input else None,
        convolution=_convolution(config),
    )


def describe(config: Any, request: HeadRequest) -> Architecture:
    body = _stack(config)
    dropout = config.hidden_dropout_prob
    labels = HeadSpec(
        outputs=request.outputs,
        input_dropout=config.pooler_dropout,
        transform=config.hidden_size,
        activation=read_activation(config, "pooler_hidden_act"),
        dropout=dropout if getattr(config, "cls_dropout", None) is None else config.cls_dropout,
    )
    language = bert.language_head(request, body, config.hidden_act)
    options = bert.token_heads("DebertaV2", request, dropout) | {
        "classification": bert.classification_head("DebertaV2", labels, "pooler.dense"),
        "masked_lm": Heads(
            "DebertaV2ForMaskedLM",
            {"language": language if config.legacy else replace(language, tied=True)},
            bert.LANGUAGE_NAMES if config.legacy else _NEWER_LANGUAGE_NAMES,
        ),
    }
    architecture = single_stack(config, body, "deberta.", _BODY_NAMES, select_head(config, request, options))
    return replace(architecture, ignored=_IGNORED, aliases=architecture.aliases if config.legacy else {})
