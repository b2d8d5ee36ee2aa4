"""The products that make attention scores. They accumulate and stay in float32 in every precision.

Qwen2's scores are near 6,000, where float16 has steps of 4 and bfloat16 of 32, while softmax depends on
differences of less than 1.
"""

from typing import Any

import tensorflow as tf

from trainer.layers.linear import float32_product


def attention_scores(queries: tf.Tensor, keys: tf.Tensor, scale: float) -> tf.Tensor:
    """The scaled [..., n, m] products of [..., n, head_dim] queries and [..., m, head_dim] keys."""
    if queries.dtype == tf.float32:
        # Scaling the queries is cheaper than scaling the scores.
        return tf.matmul(queries if scale == 1 else queries * scale, keys, transpose_b=True)

    @tf.custom_gradient
    def multiply(queries: tf.Tensor, keys: tf.Tensor) -> Any:
        def backward(d_scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # As in flash attention, these products take half-precision factors, for the tensor cores.
            d_scores = tf.cast(d_scores, queries.dtype)
            d_queries = tf.matmul(d_scores, keys)
            d_keys = tf.matmul(d_scores, queries, transpose_a=True)
            return d_queries * scale, d_keys * scale

        # Scale the result, since scaling half-precision queries would round them a second time.
        return float32_product(queries, keys) * scale, backward

    return multiply(queries, keys)


def distance_scores(tokens: tf.Tensor, vectors: tf.Tensor, scale: float) -> tf.Tensor:
    """The scaled [rows, heads, n, m] products of [rows, heads, n, head_dim] and [m, heads, head_dim]."""
    if tokens.dtype == tf.float32:
        return tf.einsum("rhnd,mhd->rhnm", tokens, scale * vectors)
    _, heads, _, head_dim = tokens.shape
    rows, _, length, _ = tf.unstack(tf.shape(tokens), 4)
    # All rows share a head's vectors, so each head is one product.
    by_head = tf.reshape(tf.transpose(tokens, [1, 0, 2, 3]), [heads, -1, head_dim])
    scores = attention_scores(by_head, tf.transpose(vectors, [1, 0, 2]), scale)
    return tf.transpose(tf.reshape(scores, [heads, rows, length, -1]), [1, 0, 2, 3])
