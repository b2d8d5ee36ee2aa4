"""Gemma 4 (text). Head sizes differ by layer, and late layers reuse earlier ones' keys and values."""

from dataclasses import replace
from typing import Any

from trainer.errors import UserError
from trainer.hub.architecture import Architecture, HeadRequest
from trainer.hub.families import gemma, llama, rotary
from trainer.hub.files.config_checks import check_setting
from trainer.layers.attention.masks import LayerType

_BLOCK_NAMES = gemma.POST_NORM_NAMES | {
    "layer_input.gate": "per_layer_input_gate",
    "layer_input.out": "per_layer_projection",
    "layer_input.norm": "post_per_layer_input_norm",
    "output_scale": "layer_scalar",
}
_STACK_NAMES = {
    "per_layer.words": "embed_tokens_per_layer",
    "per_layer.projection": "per_layer_model_projection",
    "per_layer.norm": "per_layer_projection_norm",
}
_MAY_DIFFER_BY_LAYER = {"head_dim", "num_key_value_heads"}


def _layer_type(config: Any, layer: int) -> LayerType:
    kind = config.layer_types[layer]
    own = config.per_layer_config[layer]
    is_reusing = config.kv_sharing_modes[layer] == "reuse"
    block = llama.block(
        own,
        "hidden_activation",
        intermediate_size=config.intermediate_size * (2 if is_reusing and config.use_double_wide_mlp else 1),
        branch_norms=True,
        head_norms=True,
        value_norm=True,
        score_scale=1.0,
        reuses_keys_values=is_reusing,
        keys_as_values=config.attention_k_eq_v and kind != rotary.SLIDING,
        layer_input_size=config.hidden_size_per_layer_input or 0,
        scales_output=True,
        **llama.attention_biases(config),
    )
    (layer_type,) = rotary.layer_types(config, block.head_dim, [kind], llama.window_reach(config))
    return replace(layer_type, block=block)


def describe(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "use_bidirectional_attention", ["vision"])  # Only an image's tokens then differ.
    check_setting(config, "enable_moe_block", [False])
    if config.hidden_size_per_layer_input:
        check_setting(config, "vocab_size_per_layer_input", [config.vocab_size])
    overridden = {name for each in config.to_dict().get("per_layer_config", {}).values() for name in each}
    if unknown := overridden - _MAY_DIFFER_BY_LAYER:
        raise UserError(f"This checkpoint's per_layer_config sets {min(unknown)}, which is not supported.")
    if config.kv_sharing_modes[0] == "reuse":
        raise UserError("This checkpoint takes all its keys and values from another model, so it cannot run.")
    layers = range(config.num_hidden_layers)
    layer_types = tuple(_layer_type(config, layer) for layer in layers)
    assert layer_types[0].block
    body = replace(
        llama.stack(config, layer_types[0].block, []),
        layer_types=layer_types,
        per_layer_embeddings=len(layers) if config.hidden_size_per_layer_input else 0,
    )
    heads = llama.heads(config, request, "Gemma4Text", ["classification", "tagging", "question_answering"])
    if "language" in heads.specs:
        heads = replace(gemma.with_logit_cap(config, heads), class_name="Gemma4ForCausalLM")
    architecture = gemma.decoder(config, body, heads, _BLOCK_NAMES)
    names = {f"body.{path}": architecture.prefix + name for path, name in _STACK_NAMES.items()}
    # Published checkpoints hold projections for the layers that have no use for them.
    reusing = "|".join(str(layer) for layer in layers if config.kv_sharing_modes[layer] == "reuse")
    unused = rf"model\.layers\.({reusing})\.self_attn\.[kv]_(proj|norm)\."
    return replace(architecture, names=architecture.names | names, untouched=unused)
