"""Pooling: one vector for each text, from the [tokens, hidden size] vectors of a packed batch."""

import tensorflow as tf

from trainer.models.batch import Batch


def last_before_padding(batch: Batch, pad_id: int) -> tf.Tensor:
    """Like `last_token_indices`, but passing over pad ids that end a text. With no other token, the first."""
    first = batch.first_token_indices
    positions = tf.where(batch.input_ids == pad_id, 0, batch.position_ids)
    last = tf.math.unsorted_segment_max(
        tf.reshape(positions, [-1]), tf.reshape(batch.example_indices, [-1]), tf.shape(first)[0]
    )
    return first + tf.maximum(last, 0)


def pool(mode: str, hidden: tf.Tensor, batch: Batch, unpooled: tf.Tensor | int = 0) -> tf.Tensor:
    """One of sentence-transformers' poolings, in float32. It skips each text's first `unpooled` tokens."""
    hidden = tf.cast(hidden, tf.float32)
    first = batch.first_token_indices
    last = batch.last_token_indices
    unpooled = tf.minimum(unpooled, last - first)  # a token must be left
    if mode in ("first", "last"):
        return tf.gather(hidden, last if mode == "last" else first + unpooled)
    count = tf.shape(first)[0]
    examples = tf.reshape(batch.example_indices, [-1])
    positions = tf.reshape(batch.position_ids, [-1])
    examples = tf.where(positions >= tf.gather(unpooled, tf.maximum(examples, 0)), examples, -1)
    weights = positions + 1 if mode == "weightedmean" else tf.ones_like(positions)
    weights = tf.cast(weights, tf.float32)[:, None]
    totals = tf.math.unsorted_segment_sum(weights, examples, count)
    if mode == "max":
        return tf.where(totals > 0, tf.math.unsorted_segment_max(hidden, examples, count), 0.0)
    totals = tf.maximum(totals, 1)
    sums = tf.math.unsorted_segment_sum(hidden * weights, examples, count)
    return sums / (tf.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)
