"""The numbers and choices that make a block. A dropout of None is a site that the block lacks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    centred: bool = True  # or else an RMS norm, which has no bias
    bias: bool = True
    offset: float = 0.0  # added to the stored weight


@dataclass(frozen=True, kw_only=True)
class DistanceSpec:
    """A learnt vector for each distance between two tokens, against which queries and keys are scored."""

    span: int  # vectors on each side
    reach: int | None  # with it, far distances share vectors, on a logarithmic scale that ends here
    normed: bool
    for_queries: bool
    for_keys: bool
    own_projections: bool  # or else those of the keys and queries serve
    dropout: float


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    width: int
    heads: int
    key_heads: int
    head_size: int
    inner: int
    activation: str
    norm: NormSpec
    pre_norm: bool = False
    entry_norm: bool = True  # whether a pre-norm block norms its input
    branch_norms: bool = False  # on what attention and the feed-forward network add to the stream
    head_norms: bool = False  # on each head's queries and keys
    gated: bool = False
    qkv_bias: bool = True
    attention_output_bias: bool = True
    feed_forward_bias: bool = True
    joined_qkv: bool = False
    joined_gate: bool = False
    score_scale: float | None = None  # None is one over the root of the head size
    score_cap: float | None = None
    distances: DistanceSpec | None = None
    cross_attention: bool = False
    exceeds_float16: bool = False  # the feed-forward output passes 65,504
    attention_dropout: float | None = None
    attention_output_dropout: float | None = None
    activation_dropout: float | None = None
    output_dropout: float | None = None
