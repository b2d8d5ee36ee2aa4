"""Fused linear cross-entropy: the LM head and its loss, in chunks, so all logits never exist at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from trainer.kernels import LOSS
from trainer.kernels.loss.call import Scored
from trainer.layers.activations import soft_capped
from trainer.layers.embedding import TrainedRows
from trainer.layers.linear import with_bias
from trainer.layers.operations import PLAIN, Operations

CHUNK_TOKENS = 1024
# The kernel stores no float32 logits, so its chunks can be larger. Each costs a pass over the table.
KERNEL_CHUNK_TOKENS = 4096
_TILE = 128  # matrix units slow down on a vocabulary that is not a multiple of this


@dataclass(frozen=True)
class Scoring:
    """The inputs of an LM head, whose logits are `soft_cap(hidden @ table.T, cap) + bias`."""

    hidden: tf.Tensor
    table: tf.Tensor
    bias: tf.Tensor | None = None
    cap: float | None = None
    table_trains: bool = True
    rows: TrainedRows | None = None  # of a table that is otherwise frozen

    def tensors(self) -> list[tf.Tensor]:
        """The tensors that may get a gradient. If only some rows train, they replace the table."""
        table = self.table if self.rows is None else self.rows.values
        return [tf.convert_to_tensor(each) for each in (self.hidden, table, self.bias) if each is not None]

    def of_first(self, vocabulary: int) -> "Scoring":
        if self.table.shape[0] <= vocabulary:
            return self
        return replace(
            self, table=self.table[:vocabulary], bias=None if self.bias is None else self.bias[:vocabulary]
        )

    def over(self, tensors: Sequence[tf.Tensor]) -> "Scoring":
        """Returns a copy that holds these values in place of those from `tensors()`."""
        hidden, table, *bias = tensors
        scoring = replace(self, hidden=hidden, bias=bias[0] if bias else None)
        if self.rows is None:
            return replace(scoring, table=table)
        return replace(scoring, rows=replace(self.rows, values=table))


class _Chunks:
    """Tokens cut into equal chunks. Real tokens come first, so chunks of padding can be skipped."""

    def __init__(self, scoring: Scoring, labels: tf.Tensor, operations: Operations) -> None:
        hidden, table, bias = scoring.hidden, scoring.table, scoring.bias
        self.cap = scoring.cap
        self.operations = operations
        self.vocabulary = table.shape[0]
        # A kernel must know its shapes while it is traced.
        self.tokens = labels.shape[0] or tf.shape(labels)[0]
        most = KERNEL_CHUNK_TOKENS if LOSS in operations.kernels else CHUNK_TOKENS
        self.count = (self.tokens + most - 1) // most
        self.size = (self.tokens + self.count - 1) // self.count
        self.needed = (tf.reduce_sum(tf.cast(labels >= 0, tf.int32)) + self.size - 1) // self.size
        self.hidden = self.cut(hidden, 0)
        self.labels = self.cut(labels, -1)
        self.table = tf.cast(tf.convert_to_tensor(table), tf.float32)
        self.bias = None if bias is None else tf.convert_to_tensor(bias)
        rows = scoring.rows
        if hidden.dtype != tf.float32:
            # Softmax ignores a shared offset, so centre the table: GPT-2's logits are near -100, where half
            # precision is coarse. Soft-capped logits cannot be centred, but they are small anyway.
            centre = 0.0 if self.cap else tf.reduce_mean(self.table, 0)
            spare = -self.vocabulary % _TILE
            self.table = tf.pad(tf.cast(self.table - centre, hidden.dtype), [[0, spare], [0, 0]])
            self.bias = None if bias is None else tf.pad(bias, [[0, spare]])
            rows = rows and replace(rows, values=rows.values - centre)
        if rows:  # They go in last, since XLA would have to store a float32 table to scatter into it.
            self.table = rows.put_into(self.table)

    def cut(self, values: tf.Tensor, pad_value: int) -> tf.Tensor:
        padding = [[0, self.count * self.size - self.tokens]] + [[0, 0]] * (values.shape.rank - 1)
        padded = tf.pad(values, padding, constant_values=tf.cast(pad_value, values.dtype))
        return tf.reshape(padded, [self.count, self.size, *values.shape[1:]])

    def join(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *values.shape[2:]])[: self.tokens]

    def logits(self, index: tf.Tensor) -> tf.Tensor:
        """One chunk's logits, before the soft cap and the bias."""
        return tf.matmul(self.hidden[index], self.table, transpose_b=True)

    def finished(self, logits: tf.Tensor) -> tf.Tensor:
        return with_bias(soft_capped(tf.cast(logits, tf.float32), self.cap), self.bias)[:, : self.vocabulary]

    def through_cap(self, gradient: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        if self.cap is None:
            return gradient
        slope = 1 - tf.square(tf.tanh(tf.cast(logits, tf.float32) / self.cap))
        return gradient * tf.cast(slope, logits.dtype)

    def score(self, index: tf.Tensor, factor: tf.Tensor | None = None) -> Scored:
        logits = capped = self.logits(index)
        if self.cap:
            capped = tf.cast(soft_capped(tf.cast(logits, tf.float32), self.cap), logits.dtype)
        scored = self.operations.cross_entropy(capped, self.bias, self.vocabulary, self.labels[index], factor)
        if factor is None:
            return scored
        return replace(scored, d_logits=self.through_cap(scored.d_logits, logits))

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
    """`chunks` must not be in half precision, for which a GPU can scatter only under XLA."""
    return tf.tensor_scatter_nd_update(chunks, [[index]], tf.cast(chunk, chunks.dtype)[None])


def token_scores(
    scoring: Scoring, labels: tf.Tensor, operations: Operations = PLAIN
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each token's loss and argmax. It is not differentiable. A label of -1 marks padding."""
    chunks = _Chunks(scoring, labels, operations)

    def body(index: tf.Tensor, losses: tf.Tensor, best: tf.Tensor) -> tuple[tf.Tensor, ...]:
        scored = chunks.score(index)
        return _put(losses, index, scored.losses), _put(best, index, scored.likeliest)

    losses, best = chunks.fold(body, (tf.zeros_like(chunks.labels, tf.float32), tf.zeros_like(chunks.labels)))
    return chunks.join(losses), chunks.join(best)


def _with_gradients(
    chunks: _Chunks, score: Callable[[tf.Tensor], Scored], scoring: Scoring
) -> tuple[tf.Tensor, list[tf.Tensor | None]]:
    """Returns the summed loss, and the float32 gradients of the hidden states, the table and any bias.

    If only some rows of the table train, the table's gradient holds only those rows.
    """
    rows = scoring.rows
    table_trains = scoring.table_trains or rows is not None

    def body(index: tf.Tensor, total: tf.Tensor, *sums: tf.Tensor) -> tuple[tf.Tensor, ...]:
        d_hidden, d_table, d_bias = sums
        scored = score(index)
        gradient = scored.d_logits
        d_hidden = _put(d_hidden, index, tf.matmul(gradient, chunks.table))
        if table_trains:
            of_trained = tf.gather(gradient, rows.ids, axis=1) if rows else gradient
            d_table += tf.cast(tf.matmul(of_trained, chunks.hidden[index], transpose_a=True), tf.float32)
        if chunks.bias is not None:
            d_bias += tf.reduce_sum(tf.cast(gradient, tf.float32), 0)
        return total + tf.reduce_sum(scored.losses), d_hidden, d_table, d_bias

    trained_shape = rows.values.shape if rows else chunks.table.shape
    d_table = tf.zeros(trained_shape if table_trains else [])
    total = tf.zeros([])
    d_hidden = tf.zeros_like(chunks.hidden, tf.float32)
    d_bias = tf.zeros(chunks.table.shape[:1])
    total, d_hidden, d_table, d_bias = chunks.fold(body, (total, d_hidden, d_table, d_bias))
    gradients = [chunks.join(d_hidden), d_table[: chunks.vocabulary] if table_trains else None]
    return total, gradients + ([] if chunks.bias is None else [d_bias[: chunks.vocabulary]])


def _scaled(gradients: list[tf.Tensor | None], by: tf.Tensor, scoring: Scoring) -> list[tf.Tensor | None]:
    scaled = [None if each is None else each * by for each in gradients]
    return [tf.cast(scaled[0], scoring.hidden.dtype), *scaled[1:]]


def summed_loss(
    scoring: Scoring,
    labels: tf.Tensor,
    factor: tf.Tensor,
    operations: Operations = PLAIN,
    score: Callable[[_Chunks, tf.Tensor, tf.Tensor], Scored] = _Chunks.score,
) -> tf.Tensor:
    """The summed loss. Its gradients are taken in the same pass, so no logit is computed twice.

    `factor` is what the caller will multiply the loss by. Knowing it early keeps those gradients
    within float16's range; the result is right whatever it is. `score` replaces the cross-entropy.
    """
    factor = tf.where(factor > 0, factor, 1.0)

    @tf.custom_gradient
    def loss(*tensors: tf.Tensor) -> Any:
        chunks = _Chunks(scoring.over(tensors), labels, operations)
        total, gradients = _with_gradients(chunks, lambda index: score(chunks, index, factor), scoring)
        return total, lambda upstream: _scaled(gradients, upstream / factor, scoring)

    return loss(*scoring.tensors())


def summed_divergence(
    student: Scoring, teacher: Scoring, labels: tf.Tensor, temperature: float, factor: tf.Tensor
) -> tf.Tensor:
    """Like `summed_loss`, for distillation's KL(teacher || student) at each token that is not padding.

    The two tables may differ in padding. A row that the teacher lacks has probability zero under it.
    """
    taught = _Chunks(teacher.of_first(student.table.shape[0]), labels, PLAIN)

    def score(chunks: _Chunks, index: tf.Tensor, factor: tf.Tensor) -> Scored:
        logits = chunks.logits(index)
        own = tf.nn.log_softmax(chunks.finished(logits) / temperature)
        wanted = tf.nn.log_softmax(taught.finished(taught.logits(index)) / temperature)
        real = tf.cast(chunks.labels[index] >= 0, tf.float32)[:, None]
        probabilities = tf.pad(tf.exp(wanted), [[0, 0], [0, chunks.vocabulary - taught.vocabulary]])
        d_logits = (tf.exp(own) - probabilities) * (real * factor / temperature)
        d_logits = tf.pad(d_logits, [[0, 0], [0, logits.shape[1] - chunks.vocabulary]])
        losses = tf.reduce_sum(real * tf.exp(wanted) * (wanted - own[:, : taught.vocabulary]), 1)
        return Scored(losses, d_logits=chunks.through_cap(tf.cast(d_logits, logits.dtype), logits))

    return summed_loss(student, labels, factor, PLAIN, score)


def token_losses(scoring: Scoring, labels: tf.Tensor, operations: Operations = PLAIN) -> tf.Tensor:
    """Returns each token's loss, differentiably, as DPO needs. The backward pass recomputes the logits."""

    @tf.custom_gradient
    def losses(*tensors: tf.Tensor) -> Any:
        own = scoring.over(tensors)

        def backward(upstream: tf.Tensor) -> list[tf.Tensor | None]:
            chunks = _Chunks(own, labels, operations)
            upstream = tf.convert_to_tensor(upstream)
            largest = tf.reduce_max(tf.abs(upstream))
            shares = chunks.cut(tf.math.divide_no_nan(upstream, largest), 0)

            def score(index: tf.Tensor) -> Scored:
                scored = chunks.score(index, largest)
                weights = tf.cast(shares[index], chunks.hidden.dtype)
                return replace(scored, d_logits=scored.d_logits * weights[:, None])

            return _scaled(_with_gradients(chunks, score, scoring)[1], tf.ones([]), scoring)

        return token_scores(own, labels, operations)[0], backward

    return losses(*scoring.tensors())
