"""BERT, and the parts that other encoders share with it."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, activation, offered, supported, under
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import HeadSpec, ModelSpec, StackSpec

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
BODY_NAMES = EMBEDDING_NAMES | under(
    "blocks.{}.",
    "encoder.layer.{}.",
    under("attention", "attention.", _ATTENTION_NAMES)
    | under("cross", "crossattention.", _ATTENTION_NAMES)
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
    supported(config, "position_embedding_type", ["absolute"])
    block = BlockSpec(
        width=config.hidden_size,
        heads=config.num_attention_heads,
        key_heads=config.num_attention_heads,
        head_size=config.hidden_size // config.num_attention_heads,
        inner=config.intermediate_size,
        activation=activation(config, "hidden_act"),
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
        embedding_width=config.hidden_size,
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
        transform=body.embedding_width,
        activation=function,
        norm=True,
        over_vocabulary=True,
        tied=request.tied,
    )


def language_heads(body: StackSpec, masked: Heads, causal_class: str) -> dict[str, Heads]:
    """One head serves for both kinds of language model."""
    causal = {"causal_lm": replace(masked, class_name=causal_class)} if body.causal else {}
    return {"masked_lm": masked} | causal


def pooling_head(family: str, request: HeadRequest, width: int, dropout: float, function: str) -> Heads:
    """RoBERTa's classifier, which others have taken over."""
    labels = HeadSpec(
        outputs=request.outputs, input_dropout=dropout, transform=width, activation=function, dropout=dropout
    )
    names = {"labels.transform": "classifier.dense", "labels.output": "classifier.out_proj"}
    return Heads(f"{family}ForSequenceClassification", {"labels": labels}, names)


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


def _bias_alias(names: dict[str, str]) -> dict[str, str]:
    """The output bias has two names. ALBERT's checkpoints hold both, and only the decoder's is trained."""
    bias = names.get("language.output.bias")
    return {bias.removesuffix("bias") + "decoder.bias": bias} if bias else {}


def encoder(config: Any, body: StackSpec, prefix: str, names: dict[str, str], heads: Heads) -> Architecture:
    return Architecture(
        spec=ModelSpec(body=body, heads=heads.specs, init_std=config.initializer_range),
        class_name=heads.class_name,
        prefix=prefix,
        names=under("body.", prefix, names) | under("heads.", "", heads.names),
        aliases=_bias_alias(heads.names),
    )


def describe(config: Any, request: HeadRequest) -> Architecture:
    body = stack(config)
    width = config.hidden_size
    dropout = head_dropout(config)
    language = {"language": language_head(request, body, config.hidden_act)}
    options = token_heads("Bert", request, dropout) | {
        "classification": Heads(
            "BertForSequenceClassification",
            {"labels": HeadSpec(outputs=request.outputs, transform=width, dropout=dropout)},
            {"labels.transform": "bert.pooler.dense", "labels.output": "classifier"},
        ),
        **language_heads(body, Heads("BertForMaskedLM", language, LANGUAGE_NAMES), "BertLMHeadModel"),
        "pretraining": Heads(
            "BertForPreTraining",
            language | {"sentence": HeadSpec(outputs=2, transform=width)},
            LANGUAGE_NAMES
            | {"sentence.transform": "bert.pooler.dense", "sentence.output": "cls.seq_relationship"},
        ),
    }
    return encoder(config, body, "bert.", BODY_NAMES, offered(config, request, options))
