"""BERT, and the parts that other encoders share with it."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, prefixed, select_head, single_stack
from trainer.hub.files.config_checks import check_setting, read_activation
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import HeadSpec, StackSpec

EMBEDDING_NAMES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
}
_ATTENTION_NAMES = {
    ".query": "self.query",
    ".key": "self.key",
    ".value": "self.value",
    ".out": "output.dense",
    "_norm": "output.LayerNorm",
}
BODY_NAMES = EMBEDDING_NAMES | prefixed(
    "blocks.{}.",
    "encoder.layer.{}.",
    prefixed("attention", "attention.", _ATTENTION_NAMES)
    | prefixed("cross", "crossattention.", _ATTENTION_NAMES)
    | {
        "feed_forward.up": "intermediate.dense",
        "feed_forward.down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
)
LANGUAGE_NAMES = {
    "language.transform": "cls.predictions.transform.dense",
    "language.norm": "cls.predictions.transform.LayerNorm",
    "language.output.weight": "cls.predictions.decoder.weight",
    "language.output.bias": "cls.predictions.bias",
}


def stack(config: Any) -> StackSpec:
    check_setting(config, "position_embedding_type", ["absolute"])
    block = BlockSpec(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        intermediate_size=config.intermediate_size,
        activation=read_activation(config, "hidden_act"),
        norm=NormSpec(config.layer_norm_eps),
        cross_attention=getattr(config, "add_cross_attention", False),
        attention_dropout=config.attention_probs_dropout_prob,
        attention_output_dropout=config.hidden_dropout_prob,
        output_dropout=config.hidden_dropout_prob,
    )
    return StackSpec(
        block=block,
        layers=config.num_hidden_layers,
        vocabulary=config.vocab_size,
        padding_id=config.pad_token_id,
        embedding_size=config.hidden_size,
        max_length=config.max_position_embeddings,
        causal=getattr(config, "is_decoder", False),
        learned_positions=True,
        token_types=getattr(config, "type_vocab_size", 0),
        embedding_norm=True,
        embedding_dropout=config.hidden_dropout_prob,
    )


def head_dropout(config: Any) -> float:
    return config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout


def language_head(request: HeadRequest, body: StackSpec, function: str) -> HeadSpec:
    return HeadSpec(
        outputs=body.vocabulary,
        transform=body.embedding_size,
        activation=function,
        norm=True,
        over_vocabulary=True,
        tied=request.tied,
    )


def language_heads(body: StackSpec, masked: Heads, causal_class: str) -> dict[str, Heads]:
    """The same head serves a masked LM and, if the config makes the model a decoder, a causal LM."""
    causal = {"causal_lm": replace(masked, class_name=causal_class)} if body.causal else {}
    return {"masked_lm": masked} | causal


def classification_head(family: str, spec: HeadSpec, transform: str, output: str = "classifier") -> Heads:
    """`transform` and `output` are the checkpoint's names for the head's two layers."""
    names = {"labels.transform": transform, "labels.output": output}
    return Heads(f"{family}ForSequenceClassification", {"labels": spec}, names)


def token_heads(
    family: str, request: HeadRequest, dropout: float | None, span_dropout: float | None = None
) -> dict[str, Heads]:
    return {
        "none": Heads(f"{family}Model"),
        "tagging": Heads(
            f"{family}ForTokenClassification",
            {"labels": HeadSpec(outputs=request.outputs, dropout=dropout)},
            {"labels.output": "classifier"},
        ),
        "question_answering": Heads(
            f"{family}ForQuestionAnswering",
            {"span": HeadSpec(outputs=2, dropout=span_dropout)},
            {"span.output": "qa_outputs"},
        ),
    }


def describe(config: Any, request: HeadRequest) -> Architecture:
    body = stack(config)
    hidden_size = config.hidden_size
    dropout = head_dropout(config)
    language = {"language": language_head(request, body, config.hidden_act)}
    labels = HeadSpec(outputs=request.outputs, transform=hidden_size, dropout=dropout)
    options = token_heads("Bert", request, dropout) | {
        "classification": classification_head("Bert", labels, "bert.pooler.dense"),
        **language_heads(body, Heads("BertForMaskedLM", language, LANGUAGE_NAMES), "BertLMHeadModel"),
        "pretraining": Heads(
            "BertForPreTraining",
            language | {"sentence": HeadSpec(outputs=2, transform=hidden_size)},
            LANGUAGE_NAMES
            | {"sentence.transform": "bert.pooler.dense", "sentence.output": "cls.seq_relationship"},
        ),
    }
    return single_stack(config, body, "bert.", BODY_NAMES, select_head(config, request, options))
