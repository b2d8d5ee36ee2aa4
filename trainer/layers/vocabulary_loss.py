"""Cross-entropy over a vocabulary, a chunk of tokens at a time, so the logits never exist all at once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from trainer.kernels import LOSS
from trainer.kernels.loss import Scored
from trainer.layers.basic import soft_capped
from trainer.layers.operations import PLAIN, Operations

CHUNK_TOKENS = 1024
# The kernel holds no float32 logits, and each chunk costs a pass over the table's gradient.
KERNEL_CHUNK_TOKENS = 4096
_TILE = 128  # matrix units slow down on a vocabulary that is not a multiple of this


class _Chunks:
    """Tokens cut into equal chunks. Real tokens come first, so chunks of filler are never computed."""

    def __init__(
        self,
        hidden: tf.Tensor,
        table: tf.Tensor,
        bias: tf.Tensor | None,
        labels: tf.Tensor,
        operations: Operations,
        cap: float | None,
    ) -> None:
        self.cap = cap
        self.operations = operations
        self.vocabulary = table.shape[0]
        # A kernel must know its shapes while it is traced.
        self.tokens = labels.shape[0] or tf.shape(labels)[0]
        most = KERNEL_CHUNK_TOKENS if LOSS in operations.kernels else CHUNK_TOKENS
        self.count = (self.tokens + most - 1) // most
        self.size = (self.tokens + self.count - 1) // self.count
        self.needed = (tf.reduce_sum(tf.cast(labels >= 0, tf.int32)) + self.size - 1) // self.size
        self.hidden = self._cut(hidden, 0)
        self.labels = self._cut(labels, -1)
        self.table = tf.cast(tf.convert_to_tensor(table), tf.float32)
        self.bias = None if bias is None else tf.convert_to_tensor(bias)
        if hidden.dtype != tf.float32:
            # Softmax ignores a shared offset. GPT-2's is near -100, where half precision is coarse.
            # A cap does not ignore it, but keeps the logits small.
            centred = self.table if cap else self.table - tf.reduce_mean(self.table, 0)
            spare = -self.vocabulary % _TILE
            self.table = tf.pad(tf.cast(centred, hidden.dtype), [[0, spare], [0, 0]])
            self.bias = None if bias is None else tf.pad(bias, [[0, spare]])

    def _cut(self, values: tf.Tensor, filler: int) -> tf.Tensor:
        padding = [[0, self.count * self.size - self.tokens]] + [[0, 0]] * (values.shape.rank - 1)
        padded = tf.pad(values, padding, constant_values=tf.cast(filler, values.dtype))
        return tf.reshape(padded, [self.count, self.size, *values.shape[1:]])

    def join(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *values.shape[2:]])[: self.tokens]

    def score(self, index: tf.Tensor, factor: tf.Tensor | None = None) -> Scored:
        logits = tf.matmul(self.hidden[index], self.table, transpose_b=True)
        rest = (self.bias, self.vocabulary, self.labels[index], factor)
        if self.cap is None:
            return self.operations.cross_entropy(logits, *rest)
        capped = soft_capped(tf.cast(logits, tf.float32), self.cap)
        scored = self.operations.cross_entropy(tf.cast(capped, logits.dtype), *rest)
        if factor is None:
            return scored
        slope = 1 - tf.square(capped / self.cap)
        return replace(scored, d_logits=scored.d_logits * tf.cast(slope, logits.dtype))

    def fold(self, body: Callable[..., tuple[tf.Tensor, ...]], start: tuple[tf.Tensor, ...]) -> Any:
        if isinstance(self.count, int) and self.count == 1:
            return body(0, *start)  # a loop's condition would make the host wait for the device
        return tf.while_loop(
            lambda index, _: index < self.needed,
            lambda index, state: (index + 1, body(index, *state)),
            (0, start),
            parallel_iterations=1,
        )[1]


def _put(chunks: tf.Tensor, index: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
    """`chunks` must not be in half precision, for which a GPU has this op only under XLA."""
    return tf.tensor_scatter_nd_update(chunks, [[index]], tf.cast(chunk, chunks.dtype)[None])


def token_scores(
    hidden: tf.Tensor,
    table: tf.Tensor,
    bias: tf.Tensor | None,
    labels: tf.Tensor,
    operations: Operations = PLAIN,
    cap: float | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each token's loss and likeliest id. Not differentiable. Label -1 marks filler."""
    chunks = _Chunks(hidden, table, bias, labels, operations, cap)

    def body(index: tf.Tensor, losses: tf.Tensor, best: tf.Tensor) -> tuple[tf.Tensor, ...]:
        scored = chunks.score(index)
        return _put(losses, index, scored.losses), _put(best, index, scored.likeliest)

    losses, best = chunks.fold(body, (tf.zeros_like(chunks.labels, tf.float32), tf.zeros_like(chunks.labels)))
    return chunks.join(losses), chunks.join(best)


def summed_loss(
    hidden: tf.Tensor,
    table: tf.Tensor,
    bias: tf.Tensor | None,
    labels: tf.Tensor,
    factor: tf.Tensor,
    table_trains: bool,
    operations: Operations = PLAIN,
    cap: float | None = None,
) -> tf.Tensor:
    """The summed loss. Its gradients are taken in the same pass, so no logit is computed twice.

    `factor` is what the caller will multiply the loss by. Knowing it early keeps those gradients
    within float16's range; the result is right whatever it is.
    """
    vocabulary = table.shape[0]
    factor = tf.where(factor > 0, factor, 1.0)

    @tf.custom_gradient
    def loss(hidden: tf.Tensor, table: tf.Tensor, *biases: tf.Tensor) -> Any:
        chunks = _Chunks(hidden, table, biases[0] if biases else None, labels, operations, cap)

        def body(index: tf.Tensor, total: tf.Tensor, *sums: tf.Tensor) -> tuple[tf.Tensor, ...]:
            d_hidden, d_table, d_bias = sums
            scored = chunks.score(index, factor)
            gradient = scored.d_logits
            d_hidden = _put(d_hidden, index, tf.matmul(gradient, chunks.table))
            if table_trains:
                d_table += tf.cast(tf.matmul(gradient, chunks.hidden[index], transpose_a=True), tf.float32)
            if biases:
                d_bias += tf.reduce_sum(tf.cast(gradient, tf.float32), 0)
            return total + tf.reduce_sum(scored.losses), d_hidden, d_table, d_bias

        d_table = tf.zeros(chunks.table.shape if table_trains else [])
        d_hidden = tf.zeros_like(chunks.hidden, tf.float32)
        start = (tf.zeros([]), d_hidden, d_table, tf.zeros(chunks.table.shape[:1]))
        total, d_hidden, d_table, d_bias = chunks.fold(body, start)

        def backward(upstream: tf.Tensor) -> list[tf.Tensor | None]:
            rest = upstream / factor
            return [
                tf.cast(chunks.join(d_hidden) * rest, hidden.dtype),
                d_table[:vocabulary] * rest if table_trains else None,
                *(d_bias[:vocabulary] * rest for _ in biases),
            ]

        return total, backward

    weights = [table] if bias is None else [table, bias]
    return loss(hidden, *(tf.convert_to_tensor(weight) for weight in weights))
