"""Llama (with models that use its config, such as SmolLM2), Mistral and Qwen. Gemma builds on these parts."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, prefixed, select_head, single_stack
from trainer.hub.families import rotary
from trainer.hub.families.gpt2 import decoder_heads
from trainer.hub.files.config_checks import check_setting, read_activation
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import StackSpec

BLOCK_NAMES = {
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention_norm": "input_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
    "feed_forward_norm": "post_attention_layernorm",
}
_CLASSES_WITH_OLD_PREFIX = [
    f"{family}ForQuestionAnswering" for family in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe")
]


def block(config: Any, activation_setting: str = "hidden_act", **own: Any) -> BlockSpec:
    """Returns Llama's block (RMSNorm, GQA, a gated MLP, no biases), with the fields in `own` replaced."""
    usual = BlockSpec(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        intermediate_size=getattr(config, "intermediate_size", 0),  # Qwen3.5-MoE has no dense MLP.
        activation=read_activation(config, activation_setting),
        norm=NormSpec(config.rms_norm_eps, centred=False),
        pre_norm=True,
        gated=True,
        qkv_bias=False,
        attention_output_bias=False,
        feed_forward_bias=False,
        attention_dropout=config.attention_dropout or 0.0,
    )
    return replace(usual, **own)


def attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "attention_output_bias": config.attention_bias}


def stack(config: Any, block: BlockSpec, kinds: Sequence[str], reach: int | None = None) -> StackSpec:
    return StackSpec(
        block=block,
        layers=config.num_hidden_layers,
        vocabulary=config.vocab_size,
        padding_id=config.pad_token_id,
        embedding_size=config.hidden_size,
        max_length=rotary.longest(config),
        causal=True,
        layer_types=rotary.layer_types(config, block.head_dim, kinds, reach),
        final_norm=True,
    )


def window_reach(config: Any) -> int | None:
    """Returns how many earlier tokens a token sees. The config's window includes the token itself."""
    return config.sliding_window and config.sliding_window - 1


def heads(config: Any, request: HeadRequest, family: str, without: Collection[str] = ()) -> Heads:
    options = decoder_heads(config, request, family, f"{family}ForCausalLM", tagger="score")
    return select_head(config, request, {kind: each for kind, each in options.items() if kind not in without})


def decoder(
    config: Any, body: StackSpec, heads: Heads, block_names: dict[str, str] = BLOCK_NAMES
) -> Architecture:
    prefix = "transformer." if heads.class_name in _CLASSES_WITH_OLD_PREFIX else "model."
    names = {"words": "embed_tokens", "final_norm": "norm"}
    names |= prefixed("blocks.{}.", "layers.{}.", block_names)
    architecture = single_stack(config, body, prefix, names, heads, pools_last=True)
    return replace(architecture, prefixes=("model.", "transformer."))


def describe(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "rope_interleaved", [False])
    own = block(config, feed_forward_bias=config.mlp_bias, **attention_biases(config))
    return decoder(config, stack(config, own, [rotary.FULL]), heads(config, request, "Llama"))


def describe_mistral(config: Any, request: HeadRequest) -> Architecture:
    """Llama with sliding-window attention, in every layer unless the config lists layer types."""
    kinds = getattr(config, "layer_types", None) or [rotary.SLIDING]
    body = stack(config, block(config), kinds, window_reach(config))
    return decoder(config, body, heads(config, request, "Mistral"))


def describe_qwen(config: Any, request: HeadRequest) -> Architecture:
    """Qwen2 and 2.5 add biases to queries, keys and values. Qwen3 adds QK-norm."""
    if config.model_type == "qwen2":
        own = block(config, qkv_bias=True)
    else:
        own = block(config, head_norms=True, **attention_biases(config))
    body = stack(config, own, config.layer_types, window_reach(config))
    return decoder(config, body, heads(config, request, config.model_type.capitalize()))
