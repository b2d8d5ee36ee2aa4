"""ModernBERT: a pre-norm encoder with RoPE, and sliding-window attention in most layers."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, prefixed, select_head, single_stack
from trainer.hub.families import rotary
from trainer.hub.files.config_checks import check_setting, read_activation
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import HeadSpec, StackSpec

_BLOCK_NAMES = {
    "attention.qkv": "attn.Wqkv",
    "attention.out": "attn.Wo",
    "attention_norm": "attn_norm",
    "feed_forward.gate_up": "mlp.Wi",
    "feed_forward.down": "mlp.Wo",
    "feed_forward_norm": "mlp_norm",
}
_BODY_NAMES = {
    "words": "embeddings.tok_embeddings",
    "embedding_norm": "embeddings.norm",
    "final_norm": "final_norm",
} | prefixed("blocks.{}.", "layers.{}.", _BLOCK_NAMES)


def _stack(config: Any) -> StackSpec:
    block = BlockSpec(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        intermediate_size=config.intermediate_size,
        activation=read_activation(config, "hidden_activation"),
        norm=NormSpec(config.norm_eps, bias=config.norm_bias),
        pre_norm=True,
        gated=True,
        joined_qkv=True,
        joined_gate=True,
        qkv_bias=config.attention_bias,
        attention_output_bias=config.attention_bias,
        feed_forward_bias=config.mlp_bias,
        exceeds_float16=True,
        attention_dropout=config.attention_dropout,
        attention_output_dropout=config.attention_dropout,
        activation_dropout=config.mlp_dropout,
    )
    return StackSpec(
        block=block,
        layers=config.num_hidden_layers,
        vocabulary=config.vocab_size,
        padding_id=config.pad_token_id,
        embedding_size=config.hidden_size,
        max_length=config.max_position_embeddings,
        layer_types=rotary.layer_types(
            config, block.head_dim, config.layer_types, config.local_attention // 2
        ),
        embedding_norm=True,
        embedding_dropout=config.embedding_dropout,
        first_entry_norm=False,
        final_norm=True,
    )


def _heads(task: str, name: str, spec: HeadSpec, output: str = "classifier") -> Heads:
    names = {"transform": "head.dense", "norm": "head.norm", "output": output}
    return Heads(f"ModernBertFor{task}", {name: spec}, prefixed(f"{name}.", "", names))


def describe(config: Any, request: HeadRequest) -> Architecture:
    head = HeadSpec(
        outputs=request.outputs,
        transform=config.hidden_size,
        transform_bias=config.classifier_bias,
        activation=read_activation(config, "classifier_activation"),
        norm=True,
        dropout=config.classifier_dropout,
    )
    language = replace(
        head,
        outputs=config.vocab_size,
        dropout=None,
        bias=config.decoder_bias,
        over_vocabulary=True,
        tied=request.tied,
    )
    by_mean = check_setting(config, "classifier_pooling", ["cls", "mean"]) == "mean"
    options = {
        "none": Heads("ModernBertModel"),
        "classification": _heads("SequenceClassification", "labels", replace(head, mean_pooled=by_mean)),
        "tagging": _heads("TokenClassification", "labels", head),
        "question_answering": _heads("QuestionAnswering", "span", replace(head, outputs=2)),
        "masked_lm": _heads("MaskedLM", "language", language, "decoder"),
    }
    architecture = single_stack(
        config, _stack(config), "model.", _BODY_NAMES, select_head(config, request, options)
    )
    return replace(architecture, ignored=r"^(head|decoder)\.")
