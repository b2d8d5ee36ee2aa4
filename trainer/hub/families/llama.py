"""Llama and models that use its config, such as SmolLM2, and the parts that later decoders share with it."""

from collections.abc import Collection, Sequence
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, activation, offered, supported, under
from trainer.hub.families import rotary
from trainer.hub.families.gpt2 import decoder_heads
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import ModelSpec, StackSpec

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
_OF_THE_OLDER_PREFIX = [f"{family}ForQuestionAnswering" for family in ("Llama", "Qwen2", "Qwen3")]


def block(config: Any, activation_setting: str = "hidden_act", **own: Any) -> BlockSpec:
    """With no biases. `own` are the fields in which a family differs."""
    usual = {
        "width": config.hidden_size,
        "heads": config.num_attention_heads,
        "key_heads": config.num_key_value_heads,
        "head_size": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "inner": config.intermediate_size,
        "activation": activation(config, activation_setting),
        "norm": NormSpec(config.rms_norm_eps, centred=False),
        "pre_norm": True,
        "gated": True,
        "qkv_bias": False,
        "attention_output_bias": False,
        "feed_forward_bias": False,
        "attention_dropout": config.attention_dropout or 0.0,
    }
    return BlockSpec(**usual | own)


def attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "attention_output_bias": config.attention_bias}


def stack(config: Any, block: BlockSpec, kinds: Sequence[str], reach: int | None = None) -> StackSpec:
    return StackSpec(
        block=block,
        layers=config.num_hidden_layers,
        vocabulary=config.vocab_size,
        embedding_width=config.hidden_size,
        max_length=rotary.longest(config),
        causal=True,
        sights=rotary.sights(config, block.head_size, kinds, reach),
        final_norm=True,
    )


def window_reach(config: Any) -> int | None:
    """A causal window counts the token itself."""
    return config.sliding_window and config.sliding_window - 1


def heads(config: Any, request: HeadRequest, family: str, without: Collection[str] = ()) -> Heads:
    options = decoder_heads(config, request, family, f"{family}ForCausalLM", tagger="score")
    return offered(config, request, {kind: each for kind, each in options.items() if kind not in without})


def decoder(
    config: Any, body: StackSpec, heads: Heads, block_names: dict[str, str] = BLOCK_NAMES
) -> Architecture:
    prefix = "transformer." if heads.class_name in _OF_THE_OLDER_PREFIX else "model."
    names = {"words": "embed_tokens", "final_norm": "norm"} | under("blocks.{}.", "layers.{}.", block_names)
    return Architecture(
        spec=ModelSpec(body=body, heads=heads.specs, init_std=config.initializer_range, pools_last=True),
        class_name=heads.class_name,
        prefix=prefix,
        prefixes=("model.", "transformer."),
        names=under("body.", prefix, names) | under("heads.", "", heads.names),
    )


def describe(config: Any, request: HeadRequest) -> Architecture:
    supported(config, "rope_interleaved", [False])
    own = block(config, feed_forward_bias=config.mlp_bias, **attention_biases(config))
    return decoder(config, stack(config, own, [rotary.FULL]), heads(config, request, "Llama"))
