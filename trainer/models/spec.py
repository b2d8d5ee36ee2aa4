"""The description of a model that each family builds from its config: stacks of blocks, and heads."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from trainer.layers.attention.masks import LayerType
from trainer.layers.parameters import Lora, TokenRows
from trainer.layers.quantization.format import Quantization
from trainer.layers.spec import BlockSpec, ConvolutionSpec, ExpertsSpec


@dataclass(frozen=True, kw_only=True)
class StackSpec:
    block: BlockSpec
    layers: int
    vocabulary: int
    embedding_size: int
    max_length: int | None
    padding_id: int | None = None  # like torch's `padding_idx`: looking this token up gives it no gradient
    causal: bool = False
    shared_layers: bool = False
    learned_positions: bool = False
    position_offset: int = 0
    positions_skip_padding: bool = False  # as in RoBERTa, where `position_offset - 1` is the pad token's id
    layer_types: tuple[LayerType, ...] = (LayerType(),)  # repeated over the layers
    relative_buckets: int = 0
    relative_max_distance: int = 0
    token_types: int = 0
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    embedding_projection: bool = False
    embedding_dropout: float | None = None
    final_norm: bool = False
    final_dropout: float | None = None
    first_entry_norm: bool = True  # False if the embedding norm replaces block 0's, as in ModernBERT
    convolution: ConvolutionSpec | None = None  # runs in parallel with the first block
    per_layer_embeddings: int = 0  # how many layers' inputs that table holds

    def layer_type_of(self, layer: int) -> LayerType:
        return self.layer_types[layer % len(self.layer_types)]

    def block_of(self, layer: int) -> BlockSpec:
        return self.layer_type_of(layer).block or self.block

    @property
    def blocks(self) -> list[BlockSpec]:
        return list(map(self.block_of, range(self.layers)))

    @property
    def experts(self) -> ExpertsSpec | None:
        return next((block.experts for block in self.blocks if block.experts), None)

    def source_of(self, layer: int) -> int:
        """The layer whose keys and values this one attends to, which is usually itself."""
        window = self.layer_type_of(layer).max_distance
        return next(
            each
            for each in range(layer, -1, -1)
            if not self.block_of(each).reuses_keys_values and self.layer_type_of(each).max_distance == window
        )

    @property
    def cached_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if self.source_of(layer) == layer]

    @property
    def alters_scores(self) -> str | None:
        """Why the flash attention kernel cannot run this self-attention, or None if it can."""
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
    cap: float | None = None  # a soft cap, applied to the logits before the bias
    mean_pooled: bool = False  # pool by the mean of all tokens instead of taking one token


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
    shared_embeddings: bool = False
    heads: dict[str, HeadSpec] = field(default_factory=dict)
    after_pooling: dict[str, PooledLayerSpec] = field(default_factory=dict)  # in their order
    init_std: float | None = 0.02
    pools_last: bool = False  # whether a text is pooled by its last token instead of its first
    # If set, the decoder reads the encoder's tokens shifted right, as T5's classifier does.
    decoder_start_token_id: int | None = None
    overflows_float16: bool = False

    @property
    def stacks(self) -> list[StackSpec]:
        return [self.body] if self.decoder is None else [self.body, self.decoder]


@dataclass(frozen=True)
class Tuning:
    """Which weights train, and in which precision the model computes."""

    precision: str = "float32"
    trainable_layers: int | None = None
    lora: Lora | None = None
    frozen: bool = False
    token_rows: TokenRows = field(default_factory=dict)
    quantization: Quantization | None = None

    def trained_layers(self, stack: StackSpec) -> int:
        return stack.layers if self.trainable_layers is None else min(self.trainable_layers, stack.layers)


def with_dropout(spec: Any, rate: float, suffix: str = "dropout") -> Any:
    """Returns the spec with `rate` in each dropout field that is not None and ends in `suffix`."""
    if isinstance(spec, dict):
        return {name: with_dropout(value, rate, suffix) for name, value in spec.items()}
    if isinstance(spec, tuple):
        return tuple(with_dropout(each, rate, suffix) for each in spec)
    if not dataclasses.is_dataclass(spec):
        return spec
    changes = {
        name: rate if name.endswith(suffix) and value is not None else with_dropout(value, rate, suffix)
        for name, value in vars(spec).items()
    }
    return type(spec)(**changes)  # type: ignore[misc]
