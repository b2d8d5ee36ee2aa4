"""Cross-entropy over a vocabulary, a chunk of tokens at a time, so the logits never exist all at once."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.layers.attention import HIDDEN

CHUNK_TOKENS = 1024
_TILE = 128  # matrix units slow down on a vocabulary that is not a multiple of this


class _Chunks:
    """Tokens cut into equal chunks. Real tokens come first, so chunks of filler are never computed."""

    def __init__(
        self, hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor | None, labels: tf.Tensor
    ) -> None:
        self.tokens = tf.shape(hidden)[0]
        self.count = (self.tokens + CHUNK_TOKENS - 1) // CHUNK_TOKENS
        self.size = (self.tokens + self.count - 1) // self.count
        self.needed = (tf.reduce_sum(tf.cast(labels >= 0, tf.int32)) + self.size - 1) // self.size
        self.hidden, self.labels = self._cut(hidden, 0), self._cut(labels, -1)
        self.table, self.bias = tf.cast(tf.convert_to_tensor(table), tf.float32), bias
        if hidden.dtype != tf.float32:
            # Softmax ignores a shared offset. GPT-2's is near -100, where half precision is coarse.
            self.table = self.table - tf.reduce_mean(self.table, 0)
            spare = -table.shape[0] % _TILE
            self.table = tf.pad(tf.cast(self.table, hidden.dtype), [[0, spare], [0, 0]])
            self.bias = tf.zeros(table.shape[:1]) if bias is None else bias
            self.bias = tf.pad(self.bias, [[0, spare]], constant_values=HIDDEN)

    def _cut(self, values: tf.Tensor, filler: int) -> tf.Tensor:
        padding = [[0, self.count * self.size - self.tokens]] + [[0, 0]] * (values.shape.rank - 1)
        padded = tf.pad(values, padding, constant_values=tf.cast(filler, values.dtype))
        return tf.reshape(padded, [self.count, self.size, *values.shape[1:]])

    def join(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *values.shape[2:]])[: self.tokens]

    def score(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        """A chunk's logits, losses and loss gradient, and which of its tokens are real."""
        logits = tf.cast(tf.matmul(self.hidden[index], self.table, transpose_b=True), tf.float32)
        logits = logits if self.bias is None else tf.nn.bias_add(logits, self.bias)
        labels = self.labels[index]
        losses, gradient = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
            features=logits, labels=tf.maximum(labels, 0)
        )
        real = tf.cast(labels >= 0, tf.float32)
        return logits, losses * real, gradient, real

    def fold(self, body: Callable[..., tuple[tf.Tensor, ...]], start: tuple[tf.Tensor, ...]) -> Any:
        return tf.while_loop(
            lambda index, _: index < self.needed,
            lambda index, state: (index + 1, body(index, *state)),
            (0, start),
            parallel_iterations=1,
        )[1]


def _put(chunks: tf.Tensor, index: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(chunks, [[index]], chunk[None])


def token_scores(
    hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor | None, labels: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each token's loss and likeliest id. Not differentiable. Label -1 marks filler."""
    chunks = _Chunks(hidden, table, bias, labels)

    def body(index: tf.Tensor, all_losses: tf.Tensor, best: tf.Tensor) -> tuple[tf.Tensor, ...]:
        logits, losses, _, _ = chunks.score(index)
        return _put(all_losses, index, losses), _put(best, index, tf.argmax(logits, -1, tf.int32))

    losses, best = chunks.fold(body, (tf.zeros_like(chunks.labels, tf.float32), tf.zeros_like(chunks.labels)))
    return chunks.join(losses), chunks.join(best)


def summed_loss(
    hidden: tf.Tensor,
    table: tf.Tensor,
    bias: tf.Tensor | None,
    labels: tf.Tensor,
    factor: tf.Tensor,
    table_trains: bool,
) -> tf.Tensor:
    """The summed loss. Its gradients are taken in the same pass, so no logit is computed twice.

    `factor` is what the caller will multiply the loss by. Knowing it early keeps those gradients
    within float16's range; the result is right whatever it is.
    """
    vocabulary = table.shape[0]
    factor = tf.where(factor > 0, factor, 1.0)

    @tf.custom_gradient
    def loss(hidden: tf.Tensor, table: tf.Tensor, *biases: tf.Tensor) -> Any:
        chunks = _Chunks(hidden, table, biases[0] if biases else None, labels)

        def body(index: tf.Tensor, total: tf.Tensor, *sums: tf.Tensor) -> tuple[tf.Tensor, ...]:
            d_hidden, d_table, d_bias = sums
            _, losses, gradient, real = chunks.score(index)
            gradient = tf.cast(gradient * (real * factor)[:, None], hidden.dtype)
            d_hidden = _put(d_hidden, index, tf.matmul(gradient, chunks.table))
            if table_trains:
                d_table += tf.cast(tf.matmul(gradient, chunks.hidden[index], transpose_a=True), tf.float32)
            if biases:
                d_bias += tf.reduce_sum(tf.cast(gradient, tf.float32), 0)
            return total + tf.reduce_sum(losses), d_hidden, d_table, d_bias

        d_table = tf.zeros(chunks.table.shape if table_trains else [])
        start = (tf.zeros([]), tf.zeros_like(chunks.hidden), d_table, tf.zeros(chunks.table.shape[:1]))
        total, d_hidden, d_table, d_bias = chunks.fold(body, start)

        def backward(upstream: tf.Tensor) -> list[tf.Tensor | None]:
            rest = upstream / factor
            return [
                chunks.join(d_hidden) * tf.cast(rest, hidden.dtype),
                d_table[:vocabulary] * rest if table_trains else None,
                *(d_bias[:vocabulary] * rest for _ in biases),
            ]

        return total, backward

    weights = [table] if bias is None else [table, bias]
    return loss(hidden, *(tf.convert_to_tensor(weight) for weight in weights))
