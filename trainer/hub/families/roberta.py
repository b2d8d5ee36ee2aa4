"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT whose positions start after the padding id."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, select_head, single_stack
from trainer.hub.families import bert

_CLASSES = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"}
LANGUAGE_NAMES = {
    "language.transform": "lm_head.dense",
    "language.norm": "lm_head.layer_norm",
    "language.output.weight": "lm_head.decoder.weight",
    "language.output.bias": "lm_head.bias",
}


def describe(config: Any, request: HeadRequest) -> Architecture:
    family = _CLASSES[config.model_type]
    offset = config.pad_token_id + 1
    dropout = bert.head_dropout(config)
    body = replace(
        bert.stack(config), position_offset=offset, max_length=config.max_position_embeddings - offset
    )
    masked = Heads(
        f"{family}ForMaskedLM", {"language": bert.language_head(request, body, "gelu")}, LANGUAGE_NAMES
    )
    options = bert.token_heads(family, request, dropout) | {
        "classification": bert.pooling_head(family, request, config.hidden_size, dropout, "tanh"),
        **bert.language_heads(body, masked, f"{family}ForCausalLM"),
    }
    return single_stack(config, body, "roberta.", bert.BODY_NAMES, select_head(config, request, options))
