"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT whose positions start after the padding id."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, select_head, single_stack
from trainer.hub.families import bert
from trainer.models.spec import HeadSpec, StackSpec

_CLASSES = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"}
_LANGUAGE_NAMES = {
    "language.transform": "lm_head.dense",
    "language.norm": "lm_head.layer_norm",
    "language.output.weight": "lm_head.decoder.weight",
    "language.output.bias": "lm_head.bias",
}


def list_heads(
    family: str,
    request: HeadRequest,
    body: StackSpec,
    dropout: float,
    function: str = "tanh",
    language_names: dict[str, str] = _LANGUAGE_NAMES,
) -> dict[str, Heads]:
    """RoBERTa's heads, which ELECTRA and MPNet also have. `function` is the classifier's activation."""
    width = body.block.hidden_size
    labels = HeadSpec(
        outputs=request.outputs, input_dropout=dropout, transform=width, activation=function, dropout=dropout
    )
    language = {"language": bert.language_head(request, body, "gelu")}
    masked = Heads(f"{family}ForMaskedLM", language, language_names)
    return bert.token_heads(family, request, dropout) | {
        "classification": bert.classification_head(family, labels, "classifier.dense", "classifier.out_proj"),
        **bert.language_heads(body, masked, f"{family}ForCausalLM"),
    }


def describe(config: Any, request: HeadRequest) -> Architecture:
    offset = config.pad_token_id + 1
    max_length = config.max_position_embeddings - offset
    body = replace(
        bert.stack(config), position_offset=offset, positions_skip_padding=True, max_length=max_length
    )
    options = list_heads(_CLASSES[config.model_type], request, body, bert.head_dropout(config))
    return single_stack(config, body, "roberta.", bert.BODY_NAMES, select_head(config, request, options))
