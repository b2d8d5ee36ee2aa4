"""Plain attention over long rows, for one block of queries at a time.

Only that block's mask, bias and scores exist at once. The backward pass computes them again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from trainer.kernels.dropout.call import Dropout
from trainer.layers.attention.masks import AttentionMask, KeysValues, Visibility, mask_to_bias
from trainer.layers.attention.plain import attend_at_once
from trainer.tracing.functions import tensors_in, with_tensors

# Up to this length a row's scores are stored, which is faster than computing them twice.
LONGEST_SHORT_ROW = 1024
BLOCK_QUERIES = 256
_ALIGNMENT = 8  # tensor cores are fastest on multiples of this
_LENGTH_AXIS = 2


def is_long(length: int) -> bool:
    return length > LONGEST_SHORT_ROW


def needs_blocks(visibility: Visibility) -> bool:
    """Whether the rows are long. A single query, as in generation, cannot be cut into blocks."""
    if visibility.queries.examples.shape[1] == 1:
        return False
    sides = (visibility.queries, visibility.keys)
    return any(side.long_rows or is_long(side.examples.shape[1] or 0) for side in sides)


def attend_in_blocks(
    queries: tf.Tensor, keys_values: KeysValues, mask: AttentionMask, scale: float, dropout: Dropout | None
) -> tf.Tensor:
    """The queries and the result are [rows, heads, length, head_dim]."""
    visibility = mask.visibility
    assert visibility
    shared = (keys_values, mask.position_bias)

    def attend_block(block: tf.Tensor, places: tf.Tensor, tensors: list[tf.Tensor]) -> tf.Tensor:
        (keys, values), position_bias = with_tensors(shared, tensors)
        bias = mask_to_bias(visibility.of_queries(places).allowed())
        if position_bias:
            bias += position_bias.of_block(block, keys, places)
        block_dropout = dropout and _dropout_at(dropout, places, tf.shape(block)[0])
        return attend_at_once(block, (keys, values), bias, mask.cap, scale, block_dropout)

    length = visibility.queries.examples.shape[1] or tf.shape(queries)[_LENGTH_AXIS]
    return _map_blocks(attend_block, _Blocks(length), queries, tensors_in(shared))


def _dropout_at(dropout: Dropout, places: tf.Tensor, rows: tf.Tensor) -> Dropout:
    heads = dropout.row_keys.shape[0]
    row_keys = tf.gather(tf.reshape(dropout.row_keys, [heads, rows, -1]), places, axis=2)
    return replace(dropout, row_keys=tf.reshape(row_keys, [heads, -1]))


class _Blocks:
    """A row's queries, cut into blocks of one size. The last query is repeated to fill the last block."""

    def __init__(self, length: int | tf.Tensor) -> None:
        self.length = length
        self.count = (length + BLOCK_QUERIES - 1) // BLOCK_QUERIES
        self.size = _ALIGNMENT * ((length + _ALIGNMENT * self.count - 1) // (_ALIGNMENT * self.count))

    def fold(
        self,
        body: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, list[tf.Tensor]]],
        like: tf.Tensor,
        like_sums: Sequence[tf.Tensor] = (),
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Calls `body(places, is_real)` for each block. It gives its part of a result, and terms of sums.

        The parts are joined into an array of the shape and type of `like`. The sums are float32.
        """
        _, heads, _, depth = like.shape
        # XLA would make all layers' starting values at once, even behind a barrier. So they depend on `like`.
        zero = tf.minimum(tf.cast(tf.math.is_nan(like[0, 0, 0, 0]), tf.float32), 0.0)
        blank = tf.fill([self.count, tf.shape(like)[0], heads, self.size, depth], tf.cast(zero, like.dtype))
        zeros = [tf.ensure_shape(tf.fill(tf.shape(each), zero), each.shape) for each in like_sums]

        def step(index: tf.Tensor, parts: tf.TensorArray, sums: list[tf.Tensor]) -> tuple[Any, ...]:
            places = index * self.size + tf.range(self.size)
            part, terms = body(tf.minimum(places, self.length - 1), places < self.length)
            sums = [
                tf.ensure_shape(total + tf.cast(term, total.dtype), total.shape)
                for total, term in zip(sums, terms, strict=True)
            ]
            return index + 1, parts.write(index, part), sums

        # With no second condition XLA knows the trip count, so the host need not wait for a GPU at each turn.
        _, parts, sums = tf.while_loop(
            lambda *_: True,
            step,
            (0, tf.TensorArray(like.dtype, self.count).unstack(blank), zeros),
            parallel_iterations=1,
            maximum_iterations=self.count,
        )
        by_row = tf.transpose(parts.stack(), [1, 2, 0, 3, 4])
        joined = tf.reshape(by_row, [-1, heads, self.count * self.size, depth])[:, :, : self.length]
        return tf.ensure_shape(joined, like.shape), sums


def _map_blocks(
    function: Callable[[tf.Tensor, tf.Tensor, list[tf.Tensor]], tf.Tensor],
    blocks: _Blocks,
    queries: tf.Tensor,
    shared: list[tf.Tensor],
) -> tf.Tensor:
    """Joins the results of `function(block, places, shared)`, and keeps only the inputs for the gradient.

    The loop's own gradient would keep every block's scores.
    """

    @tf.custom_gradient
    def run(queries: tf.Tensor, *shared: tf.Tensor) -> Any:
        def forward_block(places: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
            return function(tf.gather(queries, places, axis=_LENGTH_AXIS), places, list(shared)), []

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            def backward_block(places: tf.Tensor, is_real: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
                sources = [tf.gather(queries, places, axis=_LENGTH_AXIS), *map(tf.identity, shared)]
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    result = function(sources[0], places, sources[1:])
                d_result = tf.gather(upstream, places, axis=_LENGTH_AXIS)
                d_result *= tf.cast(is_real[:, None], d_result.dtype)
                d_block, *d_shared = map(tf.convert_to_tensor, tape.gradient(result, sources, d_result))
                return d_block, d_shared

            # Without this, the loop's starting values would be made in the forward pass, and saved.
            with tf.control_dependencies([upstream]):
                like = tf.ensure_shape(upstream, queries.shape)
                d_queries, sums = blocks.fold(backward_block, like, shared)
            return [
                d_queries,
                *(tf.cast(total, each.dtype) for total, each in zip(sums, shared, strict=True)),
            ]

        with record.stop_recording():
            result, _ = blocks.fold(forward_block, queries)
        return result, backward

    return run(queries, *shared)
