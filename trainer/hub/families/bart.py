"""BART: a post-norm encoder-decoder with shared token embeddings."""

from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, prefixed, select_head
from trainer.hub.files.config_checks import check_setting, read_activation
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import HeadSpec, ModelSpec, StackSpec

_ATTENTION_NAMES = {
    ".query": ".q_proj",
    ".key": ".k_proj",
    ".value": ".v_proj",
    ".out": ".out_proj",
    "_norm": "_layer_norm",
}
_STACK_NAMES = {"positions": "embed_positions", "embedding_norm": "layernorm_embedding"} | prefixed(
    "blocks.{}.",
    "layers.{}.",
    prefixed("attention", "self_attn", _ATTENTION_NAMES)
    | prefixed("cross", "encoder_attn", _ATTENTION_NAMES)
    | {"feed_forward.up": "fc1", "feed_forward.down": "fc2", "feed_forward_norm": "final_layer_norm"},
)


def _stack(config: Any, side: str) -> StackSpec:
    check_setting(config, f"{side}_layerdrop", [0])
    heads = getattr(config, f"{side}_attention_heads")
    block = BlockSpec(
        hidden_size=config.d_model,
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=config.d_model // heads,
        intermediate_size=getattr(config, f"{side}_ffn_dim"),
        activation=read_activation(config, "activation_function"),
        norm=NormSpec(1e-5),
        cross_attention=side == "decoder",
        attention_dropout=config.attention_dropout,
        attention_output_dropout=config.dropout,
        activation_dropout=config.activation_dropout,
        output_dropout=config.dropout,
    )
    return StackSpec(
        block=block,
        layers=getattr(config, f"{side}_layers"),
        vocabulary=config.vocab_size,
        padding_id=config.pad_token_id,
        embedding_size=config.d_model,
        max_length=config.max_position_embeddings,
        causal=side == "decoder",
        learned_positions=True,
        position_offset=2,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        embedding_norm=True,
        embedding_dropout=config.dropout,
    )


def describe(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "tie_word_embeddings", [True])
    language = HeadSpec(outputs=config.vocab_size, over_vocabulary=True, tied=request.tied, fixed_bias=True)
    heads = select_head(config, request, {"seq2seq": {"language": language}, "none": {}})
    body = _stack(config, "encoder")
    decoder = _stack(config, "decoder")
    return Architecture(
        spec=ModelSpec(
            body=body, decoder=decoder, shared_embeddings=True, heads=heads, init_std=config.init_std
        ),
        class_name="BartForConditionalGeneration",
        prefix="model.",
        names={
            "body.words": "model.shared",
            "heads.language.output.weight": "lm_head.weight",
            "heads.language.output.bias": "final_logits_bias",
        }
        | prefixed("body.", "model.encoder.", _STACK_NAMES)
        | prefixed("decoder.", "model.decoder.", _STACK_NAMES),
        aliases={
            f"model.{side}.embed_tokens.weight": "model.shared.weight" for side in ("encoder", "decoder")
        },
        transposed="^final_logits_bias$",
    )
