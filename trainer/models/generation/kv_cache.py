"""KV caches as ring buffers: position p lies at index p modulo the capacity.

Only a sliding-window layer ever wraps round, since the other layers' capacity covers the whole sequence. Each
function takes the [rows, heads, capacity, head_dim] keys and values of all layers that have one capacity.
"""

from typing import TypeAlias

import tensorflow as tf

from trainer.tracing.functions import in_xla_context

Size: TypeAlias = int | tf.Tensor


def held_positions(filled: tf.Tensor, capacity: Size) -> tf.Tensor:
    """The [rows, capacity] position at each index, after `filled` tokens. It is negative at an empty one."""
    last = filled[:, None] - 1
    return last - (last - tf.range(capacity)) % capacity


def from_prompts(prompts: list[tf.Tensor], filled: tf.Tensor, capacity: Size) -> list[tf.Tensor]:
    """The caches that hold the first `filled` tokens of each row."""
    positions = tf.maximum(held_positions(filled, capacity), 0)
    return [tf.gather(each, positions, axis=2, batch_dims=1) for each in prompts]


def _scatter_in_pairs(cache: tf.Tensor, indices: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Without XLA, a GPU cannot scatter half precision. It moves two values as one float32 instead."""

    def in_pairs(values: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(tf.reshape(values, tf.concat([tf.shape(values)[:3], [-1, 2]], 0)), tf.float32)

    updated = tf.tensor_scatter_nd_update(in_pairs(cache), indices, in_pairs(new))
    return tf.ensure_shape(tf.reshape(tf.bitcast(updated, cache.dtype), tf.shape(cache)), cache.shape)


def append(caches: list[tf.Tensor], new: list[tf.Tensor], filled: tf.Tensor) -> list[tf.Tensor]:
    """Writes the new tokens after each row's `filled` ones. A scatter can reuse the cache's memory."""
    rows, heads, count, _ = tf.unstack(tf.shape(new[0]), 4)
    row, head, offset = tf.meshgrid(tf.range(rows), tf.range(heads), tf.range(count), indexing="ij")
    indices = tf.stack([row, head, (filled[:, None, None] + offset) % tf.shape(caches[0])[2]], -1)
    in_pairs = not in_xla_context() and caches[0].dtype != tf.float32 and caches[0].shape[3] % 2 == 0
    scatter = _scatter_in_pairs if in_pairs else tf.tensor_scatter_nd_update
    return [scatter(old, indices, more) for old, more in zip(caches, new, strict=True)]


def resize(caches: list[tf.Tensor], capacity: tf.Tensor) -> list[tf.Tensor]:
    """No row may have wrapped round. Nothing is copied if the capacity stays the same."""
    kept = tf.minimum(capacity, tf.shape(caches[0])[2])
    start = tf.constant([0, 0, 0, 0])
    size = tf.stack([-1, caches[0].shape[1], kept, caches[0].shape[3]])
    padding = tf.stack([[0, 0], [0, 0], [0, capacity - kept], [0, 0]])
    shape = [None, caches[0].shape[1], None, caches[0].shape[3]]
    resized = [tf.raw_ops.Pad(input=tf.slice(each, start, size), paddings=padding) for each in caches]
    for each in resized:
        each.set_shape(shape)
    return resized
