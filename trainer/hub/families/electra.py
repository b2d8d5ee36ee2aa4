"""ELECTRA: BERT whose embeddings may be narrower than its layers."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, select_head, single_stack
from trainer.hub.families import bert, roberta

_LANGUAGE_NAMES = {
    "language.transform": "generator_predictions.dense",
    "language.norm": "generator_predictions.LayerNorm",
    "language.output": "generator_lm_head",
}
_OTHER_HEADS = r"^(discriminator_predictions|generator_predictions|generator_lm_head|sequence_summary)\."


def describe(config: Any, request: HeadRequest) -> Architecture:
    projects = config.embedding_size != config.hidden_size
    body = replace(bert.stack(config), embedding_size=config.embedding_size, embedding_projection=projects)
    dropout = bert.head_dropout(config)
    options = roberta.list_heads("Electra", request, body, dropout, "gelu", _LANGUAGE_NAMES)
    names = bert.BODY_NAMES | {"projection": "embeddings_project"}
    architecture = single_stack(config, body, "electra.", names, select_head(config, request, options))
    # Checkpoints may hold a projection even where the widths are equal. transformers leaves it out too.
    return replace(architecture, ignored=_OTHER_HEADS + r"|embeddings_project\.")
