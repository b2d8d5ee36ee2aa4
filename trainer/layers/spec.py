"""The sizes and options that define a block. A dropout rate of None means that there is no such dropout."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    centred: bool = True  # True for LayerNorm; False for RMSNorm, which has no bias
    bias: bool = True
    offset: float = 0.0  # added to the stored weight, as in Gemma's (1 + weight)


@dataclass(frozen=True, kw_only=True)
class DisentangledSpec:
    """DeBERTa's disentangled attention, which learns an embedding for each relative position."""

    span: int  # the number of embeddings in each direction
    max_distance: int | None  # if set, far distances share logarithmic buckets up to this one
    normed: bool
    for_queries: bool
    for_keys: bool
    own_projections: bool  # False reuses the layer's key and query projections
    dropout: float


@dataclass(frozen=True)
class ConvolutionSpec:
    size: int  # odd
    activation: str
    dropout: float


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    hidden_size: int
    num_heads: int
    num_kv_heads: int  # fewer than `num_heads` under grouped-query attention (GQA)
    head_dim: int
    intermediate_size: int
    activation: str
    norm: NormSpec
    pre_norm: bool = False
    entry_norm: bool = True  # whether a pre-norm block normalises its input
    branch_norms: bool = False  # also normalise the outputs of attention and the MLP, as Gemma 2 does
    head_norms: bool = False  # QK-norm: normalise each head's queries and keys
    gated: bool = False  # a gated MLP, such as SwiGLU or GeGLU
    qkv_bias: bool = True
    attention_output_bias: bool = True
    feed_forward_bias: bool = True
    joined_qkv: bool = False
    joined_gate: bool = False
    score_scale: float | None = None  # None means 1 / sqrt(head_dim)
    score_cap: float | None = None
    distances: DisentangledSpec | None = None
    cross_attention: bool = False
    exceeds_float16: bool = False  # the MLP's output may exceed 65,504
    attention_dropout: float | None = None
    attention_output_dropout: float | None = None
    activation_dropout: float | None = None
    output_dropout: float | None = None
