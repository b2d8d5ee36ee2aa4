"""Sorts tokens by expert, and multiplies each group by its expert's matrix. No token is dropped.

An assignment is one of a token's choices of expert. Weights are [experts, outputs, inputs].
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.tracing.functions import needs_gradient, optimization_barrier

_ALIGNMENT = 8  # tensor cores are fastest on multiples of this
MakeWeights = Callable[[tf.Tensor], tf.Tensor]


class Groups:
    """Each expert's assignments lie side by side, and no row is padding. The groups' shapes vary."""

    def __init__(self, experts: tf.Tensor, count: int) -> None:
        """`experts` has each assignment's expert, out of `count`."""
        self.count = count
        self.sizes = tf.math.unsorted_segment_sum(tf.ones_like(experts), experts, count)
        self.assignments = tf.math.top_k(-experts, tf.size(experts)).indices  # of each row
        places = tf.range(tf.size(experts))
        self.rows = tf.math.unsorted_segment_sum(places, self.assignments, tf.size(experts))  # of each one

    def _multiply(self, values: tf.Tensor, weights: tf.Tensor, transpose: bool) -> tf.Tensor:
        pairs = zip(tf.split(values, self.sizes, num=self.count), tf.unstack(weights), strict=True)
        return tf.concat([tf.matmul(group, weight, transpose_b=transpose) for group, weight in pairs], 0)

    def _weight_gradient(self, upstream: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        pairs = zip(*(tf.split(each, self.sizes, num=self.count) for each in (upstream, values)), strict=True)
        return tf.stack([tf.matmul(*pair, transpose_a=True) for pair in pairs])

    def matmul(
        self, values: tf.Tensor, held: tf.Tensor, make_weights: MakeWeights = tf.identity
    ) -> tf.Tensor:
        """`make_weights` turns a frozen `held` into the weights, once for each pass, so that none is kept."""
        trains = needs_gradient(held)

        def multiply(rows: tf.Tensor, held: tf.Tensor, transpose: bool) -> tf.Tensor:
            rows, held = optimization_barrier(rows, held)
            return self._multiply(rows, make_weights(held), transpose)

        @tf.custom_gradient
        def with_gradient(values: tf.Tensor, *trained: tf.Tensor) -> Any:
            def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
                upstream = tf.convert_to_tensor(upstream)
                d_weights = [self._weight_gradient(upstream, values)] if trains else []
                return [multiply(upstream, held, False), *d_weights]

            return multiply(values, held, True), backward

        if not trains and not needs_gradient(values):
            return multiply(values, held, True)
        return with_gradient(values, *([held] if trains else []))


class TiledGroups(Groups):
    """Static shapes, for XLA: each group is padded to whole tiles, and each tile gets its expert's weights.

    A tile is as large as the mean group, so however uneven the groups are, padding at most doubles the work.
    """

    def __init__(self, experts: tf.Tensor, count: int) -> None:
        super().__init__(experts, count)
        total = experts.shape[0]
        size = -(-total // count)
        self.tile_size = size = size if size < _ALIGNMENT else size + -size % _ALIGNMENT
        tiles = min(total, (total + count * (size - 1)) // size)
        padding = -self.sizes % size
        self.rows += tf.gather(tf.cumsum(padding, exclusive=True), experts)
        # A row of padding repeats the first assignment. Nothing reads its result, so it has no gradient.
        self.assignments = tf.math.unsorted_segment_sum(tf.range(total), self.rows, tiles * size)
        is_past = size * tf.range(tiles)[:, None] >= tf.cumsum(self.sizes + padding)[:-1]
        self.tile_experts = tf.reduce_sum(tf.cast(is_past, tf.int32), 1)

    def _by_tile(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, self.tile_size, values.shape[-1]])

    def _multiply(self, values: tf.Tensor, weights: tf.Tensor, transpose: bool) -> tf.Tensor:
        products = tf.matmul(
            self._by_tile(values), tf.gather(weights, self.tile_experts), transpose_b=transpose
        )
        return tf.reshape(products, [-1, products.shape[-1]])

    def _weight_gradient(self, upstream: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        by_tile = tf.matmul(self._by_tile(upstream), self._by_tile(values), transpose_a=True)
        total = tf.math.unsorted_segment_sum(tf.cast(by_tile, tf.float32), self.tile_experts, self.count)
        return tf.cast(total, values.dtype)
