"""ALBERT: BERT with factorised embeddings, and one layer's weights shared by all layers."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, prefixed, select_head, single_stack
from trainer.hub.families import bert
from trainer.hub.files.config_checks import check_setting
from trainer.models.spec import HeadSpec

_BLOCK_NAMES = {
    "attention.query": "attention.query",
    "attention.key": "attention.key",
    "attention.value": "attention.value",
    "attention.out": "attention.dense",
    "attention_norm": "attention.LayerNorm",
    "feed_forward.up": "ffn",
    "feed_forward.down": "ffn_output",
    "feed_forward_norm": "full_layer_layer_norm",
}
_BODY_NAMES = (
    bert.EMBEDDING_NAMES
    | {"projection": "encoder.embedding_hidden_mapping_in"}
    | prefixed("blocks.{}.", "encoder.albert_layer_groups.0.albert_layers.0.", _BLOCK_NAMES)
)
_LANGUAGE_NAMES = {
    "language.transform": "predictions.dense",
    "language.norm": "predictions.LayerNorm",
    "language.output.weight": "predictions.decoder.weight",
    "language.output.bias": "predictions.bias",
}


def describe(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "num_hidden_groups", [1])
    check_setting(config, "inner_group_num", [1])
    body = bert.stack(config)
    dropout = config.classifier_dropout_prob
    body = replace(
        body,
        block=replace(body.block, output_dropout=None),
        shared_layers=True,
        embedding_size=config.embedding_size,
        embedding_projection=True,
    )
    pooled = HeadSpec(outputs=request.outputs, transform=config.hidden_size, dropout=dropout)
    language = {"language": bert.language_head(request, body, config.hidden_act)}
    options = bert.token_heads("Albert", request, dropout) | {
        "classification": bert.classification_head("Albert", pooled, "albert.pooler"),
        "masked_lm": Heads("AlbertForMaskedLM", language, _LANGUAGE_NAMES),
        "pretraining": Heads(
            "AlbertForPreTraining",
            language | {"sentence": replace(pooled, outputs=2)},
            _LANGUAGE_NAMES
            | {"sentence.transform": "albert.pooler", "sentence.output": "sop_classifier.classifier"},
        ),
    }
    return single_stack(config, body, "albert.", _BODY_NAMES, select_head(config, request, options))
