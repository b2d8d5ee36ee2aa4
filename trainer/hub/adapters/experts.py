"""LoRA on stacked experts, which PEFT adapts through `target_parameters` and stores under other names."""

import re
from collections.abc import Collection
from typing import TypeVar

Value = TypeVar("Value")

_OURS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(\.lora_[AB]\.weight)")
_PEFTS = re.compile(r"(.*\.experts)(\.base_layer)?(\.lora_[AB]\.weight)")


def is_experts_module(module: str) -> bool:
    return module.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def to_peft_names(tensors: dict[str, Value]) -> dict[str, Value]:
    """PEFT wraps the experts' module once for each parameter, so the first one's adapter lies deeper."""

    def rename(name: str) -> str:
        match = _OURS.fullmatch(name)
        if not match:
            return name
        is_inner = match[2] == "gate_up_proj" and f"{match[1]}.down_proj{match[3]}" in tensors
        return match[1] + ".base_layer" * is_inner + match[3]

    return {rename(name): value for name, value in tensors.items()}


def from_peft_names(tensors: dict[str, Value], target_parameters: Collection[str]) -> dict[str, Value]:
    def rename(name: str) -> str:
        match = _PEFTS.fullmatch(name)
        if not match:
            return name
        is_down = any(f"{match[1]}.down_proj".endswith(each) for each in target_parameters) and not match[2]
        return f"{match[1]}.{'down_proj' if is_down else 'gate_up_proj'}{match[3]}"

    return {rename(name): value for name, value in tensors.items()}
