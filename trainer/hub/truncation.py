"""Cuts a model down to its first few layers, and adjusts its LoRA and frozen layers to match."""

import re
from dataclasses import replace

from trainer.hub.architecture import Architecture
from trainer.layers.parameters import Lora
from trainer.models.spec import ModelSpec, StackSpec


def count_layers(spec: ModelSpec) -> int:
    """For an encoder-decoder, counts the layers of the deeper stack."""
    return max(stack.layers for stack in spec.stacks)


def _truncate_stack(stack: StackSpec, layers: int) -> StackSpec:
    # The first full-attention layer may be the sixth, so keep one layer of each type.
    layer_types = tuple(dict.fromkeys(stack.layer_types))
    if any(each.block for each in layer_types):  # These layers' weights differ, so each keeps its place.
        layer_types = stack.layer_types[: max(layers, stack.layer_types.index(layer_types[-1]) + 1)]
    kept = max(layers, len(layer_types))
    return stack if stack.layers <= kept else replace(stack, layers=kept, layer_types=layer_types)


def truncate_architecture(architecture: Architecture, layers: int) -> Architecture:
    """Each stack keeps `layers`, or one of each type of layer if those are more."""
    spec = architecture.spec
    body = _truncate_stack(spec.body, layers)
    decoder = spec.decoder and _truncate_stack(spec.decoder, layers)
    # The removed layers' weights are now unused, which must not be reported as an error.
    return replace(architecture, spec=replace(spec, body=body, decoder=decoder), ignored=".")


def truncate_trainable_layers(trainable: int | None, full: ModelSpec, truncated: ModelSpec) -> int | None:
    """If the full model has a frozen layer, the truncated one keeps at least one too."""
    if trainable is None:
        return None
    kept = count_layers(truncated)
    return kept if trainable >= count_layers(full) else min(trainable, kept - 1)


def truncate_lora(lora: Lora, truncated: ModelSpec) -> Lora:
    """A target in a removed layer moves to the last one that is kept, so that it is still trained."""
    if lora.targets is None:
        return lora
    stacks = dict(zip(("body", "decoder"), truncated.stacks, strict=False))

    def move_target(found: re.Match[str]) -> str:
        layer = min(int(found[2]), stacks[found[1]].layers - 1)
        return f"{found[1]}.blocks.{layer}."

    def move(path: str) -> str:
        return re.sub(r"^(body|decoder)\.blocks\.(\d+)\.", move_target, path)

    # If the kept layer is a target itself, its own rank takes precedence.
    moved = {move(path): lora.size_at(path) for path in sorted(lora.targets)}
    kept = {path: lora.size_at(path) for path in lora.targets if move(path) == path}
    return replace(lora, targets=frozenset(moved), sizes=moved | kept)
