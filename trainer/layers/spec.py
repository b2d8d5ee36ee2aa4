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
class DeltaNetSpec:
    """Gated DeltaNet. Several value heads may share a key head, and each has a state."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    filter_size: int  # of the causal convolution

    @property
    def value_features(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The convolution runs over the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_dim + self.value_features


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts (MoE). Each expert is a gated MLP."""

    count: int
    per_token: int
    size: int  # an expert's intermediate size
    normalises_shares: bool = True  # whether the chosen experts' probabilities are scaled to sum to 1
    shared_size: int = 0  # of an expert that every token uses
    balance_weight: float = 0.0  # of the load-balancing loss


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
    value_norm: bool = False  # normalise each head's values too, with no weight
    gated_attention: bool = False  # the query projection also gives a gate for each head's output
    keys_as_values: bool = False  # the key projection also gives the values
    reuses_keys_values: bool = False  # take them from the last earlier layer of the same window that has any
    delta_net: DeltaNetSpec | None = None  # takes the place of self-attention
    experts: ExpertsSpec | None = None  # take the place of the MLP
    layer_input_size: int = 0  # of the per-layer embedding, which has a residual branch of its own
    scales_output: bool = False  # multiply the residual stream by a stored scalar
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
