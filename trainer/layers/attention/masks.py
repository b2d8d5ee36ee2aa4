"""Attention masks for packed rows: bidirectional, causal and sliding-window."""

from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.kernels.attention.call import Intervals
from trainer.layers.attention.disentangled import Distances, DistanceVectors
from trainer.layers.attention.positions import BiasByDistance, Rotary, Rotation
from trainer.layers.spec import BlockSpec

KeysValues = tuple[tf.Tensor, tf.Tensor]  # each [rows, num_kv_heads, length, head_dim]

# It is finite, so that a fully masked query gets uniform weights instead of NaN.
MASK_VALUE = -1e9


@dataclass(frozen=True)
class LayerCache:
    """The keys and values that a generated token attends to. Its own go into `recent`, which is small."""

    past: KeysValues
    recent: KeysValues

    def with_token(self, new: KeysValues, index: tf.Tensor | None) -> "LayerCache":
        """Without an index the token is appended, which is faster on a CPU, but changes a shape."""

        def add(token: tf.Tensor, held: tf.Tensor) -> tf.Tensor:
            if index is None:
                return tf.concat([held, token], 2)
            return tf.where(tf.range(held.shape[2])[:, None] == index, token, held)

        return LayerCache(self.past, (add(new[0], self.recent[0]), add(new[1], self.recent[1])))


@dataclass(frozen=True)
class Segments:
    """For [rows, length] packed tokens: each one's example (-1 for padding) and its position within it."""

    examples: tf.Tensor
    positions: tf.Tensor
    long_rows: bool = False  # says that the rows are long, where their length is not known while tracing


@dataclass(frozen=True)
class LayerType:
    """What may differ between the layers of one stack, like an entry of transformers' `layer_types`."""

    max_distance: int | None = None  # the largest distance attended to, not the window's length
    rotary: Rotary | None = None
    block: BlockSpec | None = None  # None means the stack's own


def attention_allowed(
    queries: Segments, keys: Segments, causal: bool, max_distance: int | None = None
) -> tf.Tensor:
    """Which [rows, queries, keys] pairs may attend. Training, kernels and generation all use this rule."""
    visible = queries.examples[:, :, None] == keys.examples[:, None, :]
    if causal:
        visible &= queries.positions[:, :, None] >= keys.positions[:, None, :]
    if max_distance is not None:
        visible &= tf.abs(queries.positions[:, :, None] - keys.positions[:, None, :]) <= max_distance
    return visible


@dataclass(frozen=True)
class Visibility:
    """The arguments of `attention_allowed`. Unlike its result, they grow only with a row's length."""

    queries: Segments
    keys: Segments
    causal: bool = False
    max_distance: int | None = None
    is_cross: bool = False  # whether the keys are an encoder's, which has no causal mask and no window

    def allowed(self) -> tf.Tensor:
        return attention_allowed(self.queries, self.keys, self.causal, self.max_distance)

    def of_queries(self, places: tf.Tensor) -> "Visibility":
        """Keeps only the queries at these places along each row."""
        examples = tf.gather(self.queries.examples, places, axis=1)
        positions = tf.gather(self.queries.positions, places, axis=1)
        return replace(self, queries=Segments(examples, positions))


def mask_to_bias(visible: tf.Tensor) -> tf.Tensor:
    return tf.where(visible, 0.0, MASK_VALUE)[:, None]


@dataclass(frozen=True)
class AttentionMask:
    """The mask in the form that attention takes it, with the position encodings that go with it.

    That form is `intervals` for the flash attention kernel. Otherwise it is `bias` for short rows, and
    `visibility` for long ones. A recurrent layer needs only the positions.
    """

    bias: tf.Tensor  # float32 [rows, 1 or heads, queries, keys], added to the scores
    key_positions: tf.Tensor  # [rows, keys]
    rotation: Rotation | None = None
    cache_position: tf.Tensor | None = None  # during generation, the new token's index in `LayerCache.recent`
    filled: tf.Tensor | None = None  # in a prefill, how many of each row's tokens a recurrent layer caches
    intervals: Intervals | None = None
    visibility: Visibility | None = None
    position_bias: BiasByDistance | DistanceVectors | None = None  # only with `visibility`
    is_cross: bool = False  # whether this is cross-attention
    is_causal: bool = False
    cap: float | None = None  # Gemma 2's soft cap, applied to the scores before the bias
    distances: Distances | None = None
