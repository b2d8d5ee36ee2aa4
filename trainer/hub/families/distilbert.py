"""DistilBERT: BERT with no segment ids, no pooler and no dropout after attention."""

from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, prefixed, select_head, single_stack
from trainer.hub.families import bert
from trainer.hub.files.config_checks import read_activation
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import HeadSpec, StackSpec

_BLOCK_NAMES = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.out": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "feed_forward.up": "ffn.lin1",
    "feed_forward.down": "ffn.lin2",
    "feed_forward_norm": "output_layer_norm",
}


def describe(config: Any, request: HeadRequest) -> Architecture:
    block = BlockSpec(
        hidden_size=config.dim,
        num_heads=config.n_heads,
        num_kv_heads=config.n_heads,
        head_dim=config.dim // config.n_heads,
        intermediate_size=config.hidden_dim,
        activation=read_activation(config, "activation"),
        norm=NormSpec(1e-12),
        attention_dropout=config.attention_dropout,
        output_dropout=config.dropout,
    )
    body = StackSpec(
        block=block,
        layers=config.n_layers,
        vocabulary=config.vocab_size,
        padding_id=config.pad_token_id,
        embedding_size=config.dim,
        max_length=config.max_position_embeddings,
        learned_positions=True,
        embedding_norm=True,
        embedding_dropout=config.dropout,
    )
    labels = HeadSpec(
        outputs=request.outputs, transform=config.dim, activation="relu", dropout=config.seq_classif_dropout
    )
    options = bert.token_heads("DistilBert", request, config.dropout, config.qa_dropout) | {
        "classification": bert.classification_head("DistilBert", labels, "pre_classifier"),
        "masked_lm": Heads(
            "DistilBertForMaskedLM",
            {"language": bert.language_head(request, body, config.activation)},
            prefixed(
                "language.", "vocab_", {"transform": "transform", "norm": "layer_norm", "output": "projector"}
            ),
        ),
    }
    names = bert.EMBEDDING_NAMES | prefixed("blocks.{}.", "transformer.layer.{}.", _BLOCK_NAMES)
    return single_stack(config, body, "distilbert.", names, select_head(config, request, options))
