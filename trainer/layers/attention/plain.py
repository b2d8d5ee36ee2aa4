"""Scaled dot-product attention in plain TensorFlow, with every score of the given queries at once."""

import tensorflow as tf

from trainer.kernels.dropout.call import Dropout
from trainer.layers.activations import soft_capped
from trainer.layers.attention.masks import KeysValues, LayerCache
from trainer.layers.attention.scores import attention_scores


def attend_at_once(
    queries: tf.Tensor,
    keys_values: KeysValues,
    bias: tf.Tensor,
    cap: float | None,
    scale: float,
    dropout: Dropout | None,
) -> tf.Tensor:
    """The queries and the result are [rows, heads, length, head_dim]."""
    keys, values = keys_values
    _, heads, _, depth = queries.shape
    num_kv_heads = keys.shape[1]
    rows = tf.shape(queries)[0]
    length = tf.shape(queries)[2]

    def regroup(tensor: tf.Tensor, count: int) -> tf.Tensor:
        # GQA: query heads that share a KV head are stacked by length, so keys are never repeated.
        if heads == num_kv_heads:
            return tensor
        return tf.reshape(tensor, [rows, count, -1, tf.shape(tensor)[3]])

    scores = regroup(attention_scores(regroup(queries, num_kv_heads), keys, scale), heads)
    weights = tf.cast(tf.nn.softmax(soft_capped(scores, cap) + bias), values.dtype)
    if dropout:
        weights *= tf.cast(attention_mask(dropout, rows), weights.dtype)
        values *= dropout.gain
    return tf.reshape(tf.matmul(regroup(weights, num_kv_heads), values), [rows, heads, length, depth])


def attend_to_cache(
    queries: tf.Tensor, cache: LayerCache, bias: tf.Tensor, cap: float | None, scale: float
) -> tf.Tensor:
    """From [rows, heads, 1, head_dim] to [rows, features]. Joining the cache's parts would copy them."""
    parts = (cache.past, cache.recent)
    _, heads, _, head_dim = queries.shape
    num_kv_heads = cache.past[0].shape[1]
    queries = tf.reshape(queries, [-1, num_kv_heads, heads // num_kv_heads, head_dim])
    if queries.dtype == tf.float32:
        scaled = queries * scale
        scores = tf.concat([tf.matmul(scaled, keys, transpose_b=True) for keys, _ in parts], -1)
    else:
        scores = tf.concat([attention_scores(queries, keys, scale) for keys, _ in parts], -1)
    if bias.shape[1] != 1:
        bias = tf.reshape(bias, tf.shape(scores))
    weights = tf.cast(tf.nn.softmax(soft_capped(scores, cap) + bias), queries.dtype)
    of_past, of_recent = tf.split(weights, [tf.shape(keys)[2] for keys, _ in parts], -1)
    mixed = tf.matmul(of_past, cache.past[1]) + tf.matmul(of_recent, cache.recent[1])
    return tf.reshape(mixed, [-1, heads * head_dim])


def attention_mask(dropout: Dropout, rows: tf.Tensor | int) -> tf.Tensor:
    """Which of the [rows, heads, queries, keys] attention weights are kept."""
    heads = dropout.row_keys.shape[0]
    query_keys = tf.transpose(tf.reshape(dropout.row_keys, [heads, rows, -1, 1]), [1, 0, 2, 3])
    return dropout.kept(query_keys, tf.reshape(dropout.column_keys, [rows, 1, 1, -1]))
