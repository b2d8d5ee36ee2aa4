"""GPT-2, and the heads that Llama shares with it."""

from dataclasses import replace
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest, Heads, prefixed, select_head, single_stack
from trainer.hub.files.config_checks import check_setting, read_activation
from trainer.layers.spec import BlockSpec, NormSpec
from trainer.models.spec import HeadSpec, StackSpec

_BLOCK_NAMES = {
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "attention_norm": "ln_1",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.down": "mlp.c_proj",
    "feed_forward_norm": "ln_2",
}
_BODY_NAMES = {"words": "wte", "positions": "wpe", "final_norm": "ln_f"} | prefixed(
    "blocks.{}.", "h.{}.", _BLOCK_NAMES
)


def decoder_heads(
    config: Any, request: HeadRequest, family: str, language_class: str, tagger: str
) -> dict[str, Heads]:
    language = HeadSpec(outputs=config.vocab_size, bias=False, over_vocabulary=True, tied=request.tied)
    rates = (getattr(config, setting, None) for setting in ("classifier_dropout", "hidden_dropout"))
    tags = HeadSpec(
        outputs=request.outputs,
        dropout=next((rate for rate in rates if rate is not None), 0.1),
        bias=getattr(config, "token_classification_bias", True),
    )
    return {
        "none": Heads(f"{family}Model"),
        "causal_lm": Heads(language_class, {"language": language}, {"language.output": "lm_head"}),
        "classification": Heads(
            f"{family}ForSequenceClassification",
            {"labels": HeadSpec(outputs=request.outputs, bias=False)},
            {"labels.output": "score"},
        ),
        "tagging": Heads(f"{family}ForTokenClassification", {"labels": tags}, {"labels.output": tagger}),
        "question_answering": Heads(
            f"{family}ForQuestionAnswering", {"span": HeadSpec(outputs=2)}, {"span.output": "qa_outputs"}
        ),
    }


def describe(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "scale_attn_by_inverse_layer_idx", [False])
    check_setting(config, "add_cross_attention", [False])
    block = BlockSpec(
        hidden_size=config.n_embd,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        activation=read_activation(config, "activation_function"),
        norm=NormSpec(config.layer_norm_epsilon),
        pre_norm=True,
        joined_qkv=True,
        score_scale=None if config.scale_attn_weights else 1.0,
        attention_dropout=config.attn_pdrop,
        attention_output_dropout=config.resid_pdrop,
        output_dropout=config.resid_pdrop,
    )
    body = StackSpec(
        block=block,
        layers=config.n_layer,
        vocabulary=config.vocab_size,
        embedding_size=config.n_embd,
        max_length=config.n_positions,
        causal=True,
        learned_positions=True,
        embedding_dropout=config.embd_pdrop,
        final_norm=True,
    )
    options = decoder_heads(config, request, "GPT2", "GPT2LMHeadModel", "classifier")
    heads = select_head(config, request, options)
    architecture = single_stack(config, body, "transformer.", _BODY_NAMES, heads, pools_last=True)
    return replace(architecture, transposed=r"\.c_\w+\.weight$")
