"""Plain causal attention that skips half of the scores above the diagonal, which the mask would hide."""

from dataclasses import replace

import tensorflow as tf

from trainer.kernels.dropout.call import Dropout
from trainer.layers.attention.masks import AttentionMask, KeysValues
from trainer.layers.attention.plain import attend_at_once


def attend_causally(
    queries: tf.Tensor, keys_values: KeysValues, mask: AttentionMask, scale: float, dropout: Dropout | None
) -> tf.Tensor:
    """The first half of the [rows, heads, length, head_dim] queries meets only the first half of the keys.

    More parts would skip more, but on a CPU their copies cost as much as they save.
    """
    rows, _, length, _ = tf.unstack(tf.shape(queries), 4)
    middle = (length + 1) // 2
    early, late = tf.split(queries, [middle, -1], 2)

    def attend(part: tf.Tensor, seen: KeysValues, start: tf.Tensor | int, end: tf.Tensor) -> tf.Tensor:
        part_dropout = dropout and _dropout_within(dropout, rows, start, end)
        return attend_at_once(part, seen, mask.bias[:, :, start:end, :end], mask.cap, scale, part_dropout)

    keys, values = keys_values
    early_keys_values = (keys[:, :, :middle], values[:, :, :middle])
    return tf.concat(
        [attend(early, early_keys_values, 0, middle), attend(late, keys_values, middle, length)], 2
    )


def _dropout_within(dropout: Dropout, rows: tf.Tensor, start: tf.Tensor | int, end: tf.Tensor) -> Dropout:
    heads = dropout.row_keys.shape[0]
    row_keys = tf.reshape(dropout.row_keys, [heads, rows, -1])[:, :, start:end]
    column_keys = tf.reshape(dropout.column_keys, [rows, -1])[:, :end]
    return replace(dropout, row_keys=tf.reshape(row_keys, [heads, -1]), column_keys=column_keys)
