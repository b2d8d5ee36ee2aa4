"""Reads RoPE, its scaling and sliding windows from a transformers config."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.layers.attention.masks import LayerType
from trainer.layers.attention.positions import Rotary

FULL = "full_attention"
SLIDING = "sliding_attention"
_KINDS = ("default", "linear", "llama3", "yarn", "proportional")


def _yarn_ramp(rope: dict[str, Any], head_dim: int) -> np.ndarray:
    """Returns YaRN's ramp: 1 for a high frequency, which is kept, and 0 for a low one, which is scaled."""

    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - np.clip((np.arange(head_dim // 2) - first) / (last - first or 0.001), 0, 1)


def _yarn_gain(rope: dict[str, Any], factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)


def _rotary(config: Any, rope: dict[str, Any], head_dim: int, takes_part: bool) -> Rotary:
    kind = rope.get("rope_type", "default")
    share = rope.get("partial_rotary_factor", 1)
    if kind == "proportional":  # The slowest pairs do not turn at all.
        pairs = np.arange(head_dim // 2)
        frequencies = rope["rope_theta"] ** -(2 * pairs / head_dim) / rope.get("factor", 1.0)
        return Rotary(tuple(np.where(pairs < int(share * head_dim // 2), frequencies, 0.0).tolist()))
    if takes_part and 0 < share < 1:
        head_dim = int(head_dim * share)
        share = 1
    if kind not in _KINDS or share != 1:
        raise UserError(
            f"This checkpoint's config.json has rope_parameters={rope}, which is not supported. "
            f"Supported: rope_type {', '.join(map(repr, _KINDS))}, over the whole head."
        )
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "default":
        return Rotary(tuple(frequencies.tolist()))
    factor = rope["factor"] or config.max_position_embeddings / rope["original_max_position_embeddings"]
    unscaled = np.zeros_like(frequencies)
    if kind == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        unscaled = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    if kind == "yarn":
        unscaled = _yarn_ramp(rope, head_dim)
    scaled = frequencies * (unscaled + (1 - unscaled) / factor)
    return Rotary(tuple(scaled.tolist()), _yarn_gain(rope, factor) if kind == "yarn" else 1.0)


def layer_types(
    config: Any, head_dim: int, kinds: Sequence[str], reach: int | None = None, takes_part: bool = False
) -> tuple[LayerType, ...]:
    """Describes layers of these types. `reach` is the furthest distance that a sliding layer attends to.

    `takes_part` says that the family follows `partial_rotary_factor`.
    """
    if unknown := set(kinds) - {FULL, SLIDING}:
        raise UserError(
            f"This checkpoint's config.json has layer_types with {', '.join(sorted(unknown))}, which is not "
            f"supported. Supported: {FULL}, {SLIDING}."
        )
    ropes = config.rope_parameters
    by_kind = {
        kind: LayerType(
            reach if kind == SLIDING else None, _rotary(config, ropes.get(kind, ropes), head_dim, takes_part)
        )
        for kind in kinds
    }
    return tuple(by_kind[kind] for kind in kinds)


def longest(config: Any) -> int:
    """Returns the context length. With YaRN, max_position_embeddings may still be the original length."""
    rope = config.rope_parameters
    if rope.get("rope_type") != "yarn" or not rope["factor"]:
        return config.max_position_embeddings
    return max(config.max_position_embeddings, int(rope["factor"] * rope["original_max_position_embeddings"]))
