"""Qwen3.5, in which most layers have Gated DeltaNet in place of attention."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest
from trainer.hub.families import llama, rotary
from trainer.layers.attention.masks import LayerType
from trainer.layers.spec import DeltaNetSpec, NormSpec
from trainer.models.spec import StackSpec

LINEAR = "linear_attention"
BLOCK_NAMES = llama.BLOCK_NAMES | {
    "delta_net.qkv": "linear_attn.in_proj_qkv",
    "delta_net.gate": "linear_attn.in_proj_z",
    "delta_net.rate": "linear_attn.in_proj_b",
    "delta_net.decay": "linear_attn.in_proj_a",
    "delta_net.filters": "linear_attn.conv1d.weight",
    "delta_net.log_decay_scale": "linear_attn.A_log",
    "delta_net.decay_bias": "linear_attn.dt_bias",
    "delta_net.norm": "linear_attn.norm",
    "delta_net.out": "linear_attn.out_proj",
}
MULTI_TOKEN_PREDICTION = r"^mtp\."  # a further head, which transformers does not use either


def stack(config: Any, **own: Any) -> StackSpec:
    norm = NormSpec(config.rms_norm_eps, centred=False, offset=1.0)
    own |= llama.attention_biases(config)
    block = llama.block(config, norm=norm, head_norms=True, gated_attention=True, **own)
    delta_net = DeltaNetSpec(
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_heads=config.linear_num_value_heads,
        value_dim=config.linear_value_head_dim,
        filter_size=config.linear_conv_kernel_dim,
    )
    kinds = [rotary.FULL if kind == LINEAR else kind for kind in config.layer_types]
    linear = LayerType(block=replace(block, delta_net=delta_net))
    # Text has one position for all three of the rotation's axes, so `mrope_section` changes nothing.
    attending = rotary.layer_types(config, block.head_dim, kinds, takes_part=True)
    types = (
        linear if kind == LINEAR else each for kind, each in zip(config.layer_types, attending, strict=True)
    )
    return replace(llama.stack(config, block, []), layer_types=tuple(types))


def describe(config: Any, request: HeadRequest) -> Architecture:
    heads = llama.heads(config, request, "Qwen3_5Text", without=["question_answering"])
    if "language" in heads.specs:
        heads = replace(heads, class_name="Qwen3_5ForCausalLM")
    return replace(llama.decoder(config, stack(config), heads, BLOCK_NAMES), untouched=MULTI_TOKEN_PREDICTION)
