"""What a family says of its model: stacks of blocks, and heads on top."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from trainer.layers.attention.masks import Sight
from trainer.layers.convolution import ConvolutionSpec
from trainer.layers.parameters import Lora, TokenRows
from trainer.layers.spec import BlockSpec


@dataclass(frozen=True, kw_only=True)
class StackSpec:
    block: BlockSpec
    layers: int
    vocabulary: int
    embedding_width: int
    max_length: int | None
    causal: bool = False
    shared_layers: bool = False
    learned_positions: bool = False
    position_offset: int = 0
    sights: tuple[Sight, ...] = (Sight(),)  # repeated over the layers
    relative_buckets: int = 0
    relative_reach: int = 0
    token_types: int = 0
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    embedding_projection: bool = False
    embedding_dropout: float | None = None
    final_norm: bool = False
    final_dropout: float | None = None
    first_entry_norm: bool = True  # of the first block, which the embeddings' norm may stand in for
    convolution: ConvolutionSpec | None = None  # beside the first block

    def sight_of(self, layer: int) -> Sight:
        return self.sights[layer % len(self.sights)]

    @property
    def alters_scores(self) -> str | None:
        """What its self-attention does to the scores beside hiding some, which no kernel of ours does."""
        if self.relative_buckets or self.block.distances:
            return "learns a bias for it"
        return "caps its scores" if self.block.score_cap else None


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """Dropout, a transform with its activation and norm, dropout again, then the output layer."""

    outputs: int
    input_dropout: float | None = None
    transform: int | None = None
    transform_bias: bool = True
    activation: str = "tanh"
    norm: bool = False
    hidden: int | None = None  # the user's extra layer, which no Hugging Face class has
    dropout: float | None = None
    bias: bool = True
    over_vocabulary: bool = False
    tied: bool = False
    fixed_bias: bool = False
    input_scale: float = 1.0
    cap: float | None = None  # a soft one, on the logits before the bias
    mean_pooled: bool = False  # a text is its tokens' mean, and not one of them


@dataclass(frozen=True, kw_only=True)
class PooledLayerSpec:
    """A module of sentence-transformers that acts on a text's pooled vector."""

    kind: str  # Dense, LayerNorm, Dropout or Normalize
    inputs: int
    outputs: int
    bias: bool = True
    activation: str = "Identity"  # its class in torch.nn
    residual: bool = False
    dropout: float | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    body: StackSpec
    decoder: StackSpec | None = None
    shared_words: bool = False
    heads: dict[str, HeadSpec] = field(default_factory=dict)
    after_pooling: dict[str, PooledLayerSpec] = field(default_factory=dict)  # in their order
    init_std: float | None = 0.02
    pools_last: bool = False  # whether a text's last token stands for it, or its first
    rereads_after: int | None = None  # a decoder with no targets reads this id, and then the encoder's tokens
    overflows_float16: bool = False

    @property
    def stacks(self) -> list[StackSpec]:
        return [self.body] if self.decoder is None else [self.body, self.decoder]


@dataclass(frozen=True)
class Tuning:
    """Which weights train, and how they are computed with."""

    precision: str = "float32"
    trainable_layers: int | None = None
    lora: Lora | None = None
    frozen: bool = False
    token_rows: TokenRows = field(default_factory=dict)

    def trained_layers(self, stack: StackSpec) -> int:
        return stack.layers if self.trainable_layers is None else min(self.trainable_layers, stack.layers)


def with_dropout(spec: Any, rate: float, suffix: str = "dropout") -> Any:
    """The spec with a new rate at every dropout site that it has and whose name ends in `suffix`."""
    if isinstance(spec, dict):
        return {name: with_dropout(value, rate, suffix) for name, value in spec.items()}
    if not dataclasses.is_dataclass(spec):
        return spec
    changes = {
        name: rate if name.endswith(suffix) and value is not None else with_dropout(value, rate, suffix)
        for name, value in vars(spec).items()
    }
    return type(spec)(**changes)  # type: ignore[misc]
