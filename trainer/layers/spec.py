"""The numbers and choices that make a block. A dropout of None is a site that the block lacks."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    width: int
    heads: int
    key_heads: int
    head_size: int
    inner: int
    activation: str
    norm_epsilon: float
    centred_norm: bool = True
    pre_norm: bool = False
    gated: bool = False
    attention_bias: bool = True
    feed_forward_bias: bool = True
    joined_qkv: bool = False
    scaled_attention: bool = True
    cross_attention: bool = False
    exceeds_float16: bool = False  # the feed-forward output passes 65,504
    attention_dropout: float | None = None
    attention_output_dropout: float | None = None
    activation_dropout: float | None = None
    output_dropout: float | None = None
