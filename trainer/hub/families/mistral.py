"""Mistral: Llama with a sliding window, in every layer unless the config names their kinds."""

from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest
from trainer.hub.families import llama, rotary


def describe(config: Any, request: HeadRequest) -> Architecture:
    kinds = getattr(config, "layer_types", None) or [rotary.SLIDING]
    body = llama.stack(config, llama.block(config), kinds, llama.window_reach(config))
    return llama.decoder(config, body, llama.heads(config, request, "Mistral"))
