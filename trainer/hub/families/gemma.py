"""Gemma 1, 2 and 3 (text). Gemma 2 and 3 add post-norms, and sliding-window attention in most layers."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads
from trainer.hub.families import llama, rotary
from trainer.hub.files.config_checks import check_setting
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import StackSpec

POST_NORM_NAMES = llama.BLOCK_NAMES | {
    "attention_output_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "output_norm": "post_feedforward_layernorm",
}


def _block(config: Any, activation_setting: str, **own: Any) -> BlockSpec:
    norm = NormSpec(config.rms_norm_eps, centred=False, offset=1.0)
    return llama.block(config, activation_setting, norm=norm, **llama.attention_biases(config), **own)


def _post_norm_block(config: Any, **own: Any) -> BlockSpec:
    scale = config.query_pre_attn_scalar**-0.5
    return _block(config, "hidden_activation", branch_norms=True, score_scale=scale, **own)


def with_logit_cap(config: Any, heads: Heads) -> Heads:
    if "language" not in heads.specs:
        return heads
    language = replace(heads.specs["language"], cap=config.final_logit_softcapping)
    return replace(heads, specs={"language": language})


def decoder(config: Any, body: StackSpec, heads: Heads, block_names: dict[str, str]) -> Architecture:
    body = replace(body, embedding_scale=config.hidden_size**0.5)
    architecture = llama.decoder(config, body, heads, block_names)
    return replace(architecture, spec=replace(architecture.spec, overflows_float16=True))


def describe_gemma1(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "use_bidirectional_attention", [False])
    check_setting(config, "hidden_activation", [config.hidden_act])  # transformers 4 preferred this setting
    body = llama.stack(config, _block(config, "hidden_act"), [rotary.FULL])
    heads = llama.heads(config, request, "Gemma", without=["question_answering"])
    return decoder(config, body, heads, llama.BLOCK_NAMES)


def describe_gemma2(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "use_bidirectional_attention", [False])
    block = _post_norm_block(config, score_cap=config.attn_logit_softcapping)
    body = llama.stack(config, block, config.layer_types, llama.window_reach(config))
    heads = llama.heads(config, request, "Gemma2", without=["question_answering"])
    return decoder(config, body, with_logit_cap(config, heads), POST_NORM_NAMES)


def describe_gemma3(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "attn_logit_softcapping", [None])  # transformers reads it, and then applies none
    causal = not config.use_bidirectional_attention
    # For a bidirectional window, transformers has halved the setting already.
    reach = llama.window_reach(config) if causal else config.sliding_window
    body = llama.stack(config, _post_norm_block(config, head_norms=True), config.layer_types, reach)
    lacking = ["question_answering", "tagging", *([] if causal else ["causal_lm"])]
    heads = llama.heads(config, request, "Gemma3Text", without=lacking)
    if "language" in heads.specs:
        heads = replace(heads, class_name="Gemma3ForCausalLM")
    return decoder(config, replace(body, causal=causal), with_logit_cap(config, heads), POST_NORM_NAMES)
