"""Position encodings inside attention: rotary embeddings (RoPE) and T5's relative position bias."""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from trainer.layers.embedding import Embedding
from trainer.layers.parameters import Scope

Rotation = tuple[tf.Tensor, tf.Tensor]


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    gain: float = 1.0  # YaRN's attention factor, which scales both queries and keys

    def at(self, positions: tf.Tensor) -> Rotation:
        frequencies = tf.constant(self.frequencies * 2, tf.float32)
        angles = tf.cast(positions, tf.float32)[:, None, :, None] * frequencies
        return self.gain * tf.cos(angles), self.gain * tf.sin(angles)


def rotate(heads: tf.Tensor, by: Rotation) -> tf.Tensor:
    """Applies RoPE to [rows, heads, length, head_dim], in the layout of transformers' `rotate_half`.

    With fewer angles than a head has features, the rest stay as they are.
    """
    if (turned := by[0].shape[-1]) < heads.shape[-1]:
        part, rest = tf.split(heads, [turned, heads.shape[-1] - turned], -1)
        return tf.concat([rotate(part, by), rest], -1)
    wide = tf.cast(heads, tf.float32)
    first, second = tf.split(wide, 2, axis=-1)
    return tf.cast(wide * by[0] + tf.concat([-second, first], -1) * by[1], heads.dtype)


def by_partner(by_distance: tf.Tensor) -> tf.Tensor:
    """Turns [rows, heads, n, n + m] into [rows, heads, n, m], taking entry (i, j) from (i, n + j - i).

    This is Transformer-XL's relative shift: reshaping to shorter rows shifts each one, with no gather.
    """
    rows, heads, length, width = tf.unstack(tf.shape(by_distance), 4)
    flat = tf.reshape(by_distance, [rows, heads, -1])[:, :, length:]
    return tf.reshape(flat, [rows, heads, length, width - 1])[..., : width - length]


def _bucket_of_distance(buckets: int, max_distance: int, causal: bool) -> np.ndarray:
    """T5's bucket for each key-minus-query distance: exact when near, logarithmic when far."""
    distance = np.arange(-max_distance, max_distance + 1)
    side = buckets if causal else buckets // 2
    span = np.maximum(-distance, 0) if causal else np.abs(distance)
    exact = side // 2
    # Use float32 as PyTorch does, so that a distance on a bucket's edge lands in the same bucket.
    share = np.log(np.maximum(span, 1).astype(np.float32) / exact) / math.log(max_distance / exact)
    far = np.minimum(exact + (share * (side - exact)).astype(np.int32), side - 1)
    return np.where(span < exact, span, far) + (0 if causal else side * (distance > 0))


@dataclass(frozen=True)
class BiasByDistance:
    """T5's bias for long rows, which is spread over the pairs of one block of queries at a time."""

    table: tf.Tensor  # [2 x max_distance + 1, heads], by key-minus-query distance

    def of_block(self, queries: tf.Tensor, keys: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """The [1, heads, queries, keys] bias of the queries at these consecutive places."""
        furthest = self.table.shape[0] // 2
        count = tf.shape(queries)[2]
        distance = tf.range(-count, tf.shape(keys)[2]) - places[0]
        biases = tf.gather(self.table, tf.clip_by_value(distance, -furthest, furthest) + furthest)
        return by_partner(tf.tile(tf.transpose(biases)[None, :, None], [1, 1, count, 1]))


class RelativeBias(Embedding):
    def __init__(
        self, scope: Scope, buckets: int, max_distance: int, heads: int, width: int, causal: bool
    ) -> None:
        super().__init__(scope, buckets, heads, std=width**-0.5)
        self.max_distance = max_distance
        self.buckets = _bucket_of_distance(buckets, max_distance, causal).astype(np.int32)

    def by_distance(self) -> BiasByDistance:
        return BiasByDistance(self(tf.constant(self.buckets)))

    def between(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """The [rows, heads, queries, keys] bias between two [rows, length] arrays of positions."""
        distance = keys[:, None, :] - queries[:, :, None]
        distance = tf.clip_by_value(distance, -self.max_distance, self.max_distance)
        return tf.transpose(self(tf.gather(self.buckets, distance + self.max_distance)), [0, 3, 1, 2])
