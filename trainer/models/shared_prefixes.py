"""Finds the tokens that a prefill's prompts share, such as a system prompt, so that each is computed once.

In a causal model, a token's hidden state depends only on the tokens up to it. Attention and its inputs'
projections still see whole rows, but the rest of each block works on the distinct tokens alone, as in
RadixMLP.
"""

from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class SharedPrefixes:
    distinct: tf.Tensor  # flat indices into rows x length, of the tokens to compute
    copies: tf.Tensor  # for every token, the place of its equal among those

    @classmethod
    def of(cls, ids: tf.Tensor, lengths: tf.Tensor) -> "SharedPrefixes":
        """`ids` is [rows, length]. Nothing reads a row past its length, so any token will do there."""
        positions = tf.range(tf.shape(ids)[1])
        differs = ids[:, None] != ids[None]
        common = tf.reduce_min(tf.where(differs, positions, tf.size(positions)), -1)
        common = tf.minimum(common, lengths[None])
        first_rows = tf.argmax(tf.cast(common[..., None] > positions, tf.int32), 1, tf.int32)
        sources = tf.where(positions < lengths[:, None], first_rows * tf.size(positions) + positions, 0)
        return cls(*tf.unique(tf.reshape(sources, [-1])))
