"""Qwen2 and 2.5, with biases on queries, keys and values; and Qwen3, with norms on queries and keys."""

from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest
from trainer.hub.families import llama


def describe(config: Any, request: HeadRequest) -> Architecture:
    if config.model_type == "qwen2":
        block = llama.block(config, qkv_bias=True)
    else:
        block = llama.block(config, head_norms=True, **llama.attention_biases(config))
    body = llama.stack(config, block, config.layer_types, llama.window_reach(config))
    return llama.decoder(config, body, llama.heads(config, request, config.model_type.capitalize()))
