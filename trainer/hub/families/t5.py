"""T5, Flan-T5 and mT5: relative position buckets, RMS norm and no biases."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, prefixed, select_head
from trainer.hub.families import bert
from trainer.hub.files.config_checks import read_activation
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import HeadSpec, ModelSpec, StackSpec

_ATTENTION_NAMES = {"query": "q", "key": "k", "value": "v", "out": "o"}


def _stack_names(gated: bool, feed_forward: int) -> dict[str, str]:
    inputs = {"gate": "wi_0", "up": "wi_1"} if gated else {"up": "wi"}
    block = (
        prefixed("attention.", "0.SelfAttention.", _ATTENTION_NAMES)
        | prefixed("cross.", "1.EncDecAttention.", _ATTENTION_NAMES)
        | prefixed("feed_forward.", f"{feed_forward}.DenseReluDense.", inputs | {"down": "wo"})
        | {
            "attention_norm": "0.layer_norm",
            "cross_norm": "1.layer_norm",
            "feed_forward_norm": f"{feed_forward}.layer_norm",
        }
    )
    return prefixed("blocks.{}.", "block.{}.layer.", block) | {
        "relative": "block.0.layer.0.SelfAttention.relative_attention_bias",
        "final_norm": "final_layer_norm",
    }


def _encoder(config: Any) -> StackSpec:
    rate = config.dropout_rate
    block = BlockSpec(
        hidden_size=config.d_model,
        num_heads=config.num_heads,
        num_kv_heads=config.num_heads,
        head_dim=config.d_kv,
        intermediate_size=config.d_ff,
        activation=read_activation(config, "dense_act_fn"),
        norm=NormSpec(config.layer_norm_epsilon, centred=False),
        pre_norm=True,
        gated=config.is_gated_act,
        qkv_bias=False,
        attention_output_bias=False,
        feed_forward_bias=False,
        score_scale=1.0,
        exceeds_float16=True,
        attention_dropout=rate,
        attention_output_dropout=rate,
        activation_dropout=rate,
        output_dropout=rate,
    )
    return StackSpec(
        block=block,
        layers=config.num_layers,
        vocabulary=config.vocab_size,
        embedding_size=config.d_model,
        max_length=None,
        relative_buckets=config.relative_attention_num_buckets,
        relative_max_distance=config.relative_attention_max_distance,
        embedding_dropout=rate,
        final_norm=True,
        final_dropout=rate,
    )


def _heads(config: Any, request: HeadRequest) -> Heads:
    family = config.model_type.upper()
    scaled = family == "T5" and getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    language = HeadSpec(
        outputs=config.vocab_size,
        bias=False,
        over_vocabulary=True,
        tied=request.tied,
        input_scale=config.d_model**-0.5 if scaled else 1.0,
    )
    rate = config.classifier_dropout
    labels = HeadSpec(outputs=request.outputs, input_dropout=rate, transform=config.d_model, dropout=rate)
    options = bert.token_heads(family, request, rate) | {
        "none": Heads(f"{family}ForConditionalGeneration"),
        "seq2seq": Heads(
            f"{family}ForConditionalGeneration", {"language": language}, {"language.output": "lm_head"}
        ),
        "classification": bert.classification_head(
            family, labels, "classification_head.dense", "classification_head.out_proj"
        ),
    }
    return select_head(config, request, options)


def describe(config: Any, request: HeadRequest) -> Architecture:
    body = _encoder(config)
    block = replace(body.block, cross_attention=True)
    decoder = replace(body, block=block, layers=config.num_decoder_layers, causal=True)
    heads = _heads(config, request)
    spec = ModelSpec(body=body, decoder=decoder, shared_embeddings=True, heads=heads.specs, init_std=None)
    stored_class = (config.architectures or [""])[0]
    stores_no_decoder = stored_class.endswith(("EncoderModel", "ForTokenClassification"))
    if request.kind == "tagging" or (request.kind == "none" and stores_no_decoder):
        spec = replace(spec, decoder=None)
        heads = replace(
            heads, class_name=heads.class_name.replace("ForConditionalGeneration", "EncoderModel")
        )
    elif request.kind in ("classification", "question_answering"):
        start_id = getattr(config, "decoder_start_token_id", None)
        spec = replace(
            spec,
            pools_last=True,
            decoder_start_token_id=config.pad_token_id if start_id is None else start_id,
        )
    prefix = "transformer." if request.kind in ("classification", "tagging") else ""
    names = (
        {"body.words": "shared"}
        | prefixed("body.", "encoder.", _stack_names(block.gated, feed_forward=1))
        | prefixed("decoder.", "decoder.", _stack_names(block.gated, feed_forward=2))
    )
    tables = [f"{prefix}{side}.embed_tokens.weight" for side in ("encoder", "decoder")]
    return Architecture(
        spec=spec,
        class_name=heads.class_name,
        prefix=prefix,
        prefixes=("transformer.",),
        names=prefixed("", prefix, names) | prefixed("heads.", "", heads.names),
        aliases=dict.fromkeys(tables, f"{prefix}shared.weight"),
        ignored=None if spec.decoder else r"(^|\.)decoder\.",
        never_quantized=r"\.wo$",
    )
