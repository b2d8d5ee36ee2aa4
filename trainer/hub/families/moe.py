"""The mixtures of experts: Mixtral, Qwen3-MoE and Qwen3.5-MoE."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest
from trainer.hub.families import llama, qwen3_5, rotary
from trainer.hub.files.config_checks import check_setting
from trainer.layers.spec import ExpertsSpec

# hub/files/experts.py presents the experts under these names, however they are stored.
_BLOCK_NAMES = qwen3_5.BLOCK_NAMES | {
    "feed_forward.router": "mlp.gate",
    "feed_forward.experts.gate_up": "mlp.experts.gate_up_proj",
    "feed_forward.experts.down": "mlp.experts.down_proj",
    "feed_forward.shared_gate": "mlp.shared_expert_gate",
    **{f"feed_forward.shared.{name}": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
}


def _experts(config: Any, size: int, **own: Any) -> ExpertsSpec:
    weight = config.router_aux_loss_coef if config.output_router_logits else 0.0
    return ExpertsSpec(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        size=size,
        balance_weight=weight,
        **own,
    )


def describe_mixtral(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "router_jitter_noise", [0.0])
    block = llama.block(config, experts=_experts(config, config.intermediate_size))
    body = llama.stack(config, block, [rotary.SLIDING], llama.window_reach(config))
    return llama.decoder(config, body, llama.heads(config, request, "Mixtral"), _BLOCK_NAMES)


def describe_qwen3(config: Any, request: HeadRequest) -> Architecture:
    dense = llama.block(config, head_norms=True, **llama.attention_biases(config))
    experts = _experts(config, config.moe_intermediate_size, normalises_shares=config.norm_topk_prob)
    body = llama.stack(config, dense, [rotary.SLIDING], llama.window_reach(config))

    def is_sparse(layer: int) -> bool:
        is_due = (layer + 1) % config.decoder_sparse_step == 0
        return is_due and config.num_experts > 0 and layer not in config.mlp_only_layers

    blocks = (replace(dense, experts=experts) if is_sparse(layer) else dense for layer in range(body.layers))
    body = replace(body, layer_types=tuple(replace(body.layer_types[0], block=block) for block in blocks))
    return llama.decoder(config, body, llama.heads(config, request, "Qwen3Moe"), _BLOCK_NAMES)


def describe_qwen3_5(config: Any, request: HeadRequest) -> Architecture:
    experts = _experts(
        config, config.moe_intermediate_size, shared_size=config.shared_expert_intermediate_size
    )
    heads = llama.heads(
        config, request, "Qwen3_5MoeText", ["classification", "tagging", "question_answering"]
    )
    if "language" in heads.specs:
        heads = replace(heads, class_name="Qwen3_5MoeForCausalLM")
    body = qwen3_5.stack(config, experts=experts)
    architecture = llama.decoder(config, body, heads, _BLOCK_NAMES)
    return replace(architecture, untouched=qwen3_5.MULTI_TOKEN_PREDICTION)
