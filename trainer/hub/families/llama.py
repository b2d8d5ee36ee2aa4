"""Llama and models that use its config, such as SmolLM2: rotary positions and grouped queries."""

from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.hub.architecture import Architecture, HeadRequest, activation, supported, under
from trainer.hub.families.gpt2 import decoder_heads
from trainer.layers.spec import BlockSpec
from trainer.models.spec import ModelSpec, StackSpec

_BLOCK_NAMES = {
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention_norm": "input_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
    "feed_forward_norm": "post_attention_layernorm",
}
_BODY_NAMES = {"words": "embed_tokens", "final_norm": "norm"} | under(
    "blocks.{}.", "layers.{}.", _BLOCK_NAMES
)


def _frequencies(rope: dict[str, Any], depth: int) -> np.ndarray:
    kind = rope.get("rope_type", "default")
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise UserError(
            f"This checkpoint's config.json has rope_parameters={rope}, which is not supported. "
            "Supported: rope_type 'default', 'linear' or 'llama3' over the whole head."
        )
    frequencies = rope["rope_theta"] ** -(np.arange(0, depth, 2) / depth)
    if kind != "llama3":
        return frequencies / (rope["factor"] if kind == "linear" else 1)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    unscaled = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return frequencies * (unscaled + (1 - unscaled) / rope["factor"])


def describe(config: Any, request: HeadRequest) -> Architecture:
    supported(config, "rope_interleaved", [False])
    block = BlockSpec(
        width=config.hidden_size,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        inner=config.intermediate_size,
        activation=activation(config, "hidden_act"),
        norm_epsilon=config.rms_norm_eps,
        centred_norm=False,
        pre_norm=True,
        gated=True,
        attention_bias=config.attention_bias,
        feed_forward_bias=config.mlp_bias,
        attention_dropout=config.attention_dropout or 0.0,
    )
    body = StackSpec(
        block=block,
        layers=config.num_hidden_layers,
        vocabulary=config.vocab_size,
        embedding_width=config.hidden_size,
        max_length=config.max_position_embeddings,
        causal=True,
        rotary_frequencies=tuple(_frequencies(config.rope_parameters, config.head_dim).tolist()),
        final_norm=True,
    )
    heads = decoder_heads(config, request, "Llama", "LlamaForCausalLM")
    return Architecture(
        spec=ModelSpec(body=body, heads=heads.specs, init_std=config.initializer_range),
        class_name=heads.class_name,
        prefix="model.",
        names=under("body.", "model.", _BODY_NAMES) | under("heads.", "", heads.names),
    )
