"""The maths between a block's matrix products: the one seam between blocks and our Triton kernels.

Each operation calls its kernel if that is in use, and otherwise does the same in plain TensorFlow. Tensors
that were split from one matmul are concatenated again for a kernel. XLA cancels both ops.
"""

from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.kernels import ACTIVATION, ATTENTION, LOSS, NORM
from trainer.kernels.activation.call import activate
from trainer.kernels.attention.call import Heads, attend
from trainer.kernels.dropout.call import Dropout
from trainer.kernels.launch import Launcher
from trainer.kernels.loss.call import Scored, cross_entropy
from trainer.kernels.norm.call import Branch, Normalisation, add_and_normalise
from trainer.layers.activations import ACTIVATIONS
from trainer.layers.attention.blockwise import attend_in_blocks, needs_blocks
from trainer.layers.attention.causal import attend_causally
from trainer.layers.attention.intervals import intervals_of
from trainer.layers.attention.masks import MASK_VALUE, AttentionMask, KeysValues, Visibility, mask_to_bias
from trainer.layers.attention.plain import attend_at_once
from trainer.layers.linear import Product, with_bias
from trainer.layers.norm import apply_norm
from trainer.tracing.functions import in_xla_context


@dataclass(frozen=True)
class Residual:
    """The residual stream, and its normalised form that the next branch takes as input."""

    stream: tf.Tensor
    normed: tf.Tensor | None = None


@dataclass(frozen=True)
class Operations:
    launcher: Launcher | None = None
    kernels: tuple[str, ...] = ()

    def without(self, kernel: str) -> "Operations":
        return replace(self, kernels=tuple(each for each in self.kernels if each != kernel))

    def _launcher_for(self, kernel: str) -> Launcher | None:
        return self.launcher if kernel in self.kernels else None

    def mask(self, visibility: Visibility, read: tf.Tensor | None = None) -> AttentionMask:
        """The mask in the form that `attend` needs. If `read` is given, only those outputs must be right."""
        mask = AttentionMask(
            None, visibility.keys.positions, is_cross=visibility.is_cross, is_causal=visibility.causal
        )
        if ATTENTION in self.kernels:
            return replace(mask, intervals=intervals_of(visibility, read))
        if needs_blocks(visibility):
            return replace(mask, visibility=visibility)
        return replace(mask, bias=mask_to_bias(visibility.allowed()))

    def attend(
        self,
        queries: tf.Tensor,
        keys_values: KeysValues,
        mask: AttentionMask,
        scale: float,
        dropout: Dropout | None,
    ) -> tf.Tensor:
        """Scaled dot-product attention, from [rows, heads, length, head_dim] to [tokens, features]."""
        if self.launcher and mask.intervals is not None:
            keys, values = keys_values
            if mask.is_cross:
                packed = [by_token(queries), tf.concat([by_token(keys), by_token(values)], 1)]
            else:
                packed = [tf.concat([by_token(queries), by_token(keys), by_token(values)], 1)]
            sizes = Heads(queries.shape[1], keys.shape[1], queries.shape[3], scale)
            return attend(self.launcher, packed, sizes, mask.intervals, dropout)
        if mask.visibility:
            return by_token(attend_in_blocks(queries, keys_values, mask, scale, dropout))
        if mask.is_causal and not in_xla_context():
            return by_token(attend_causally(queries, keys_values, mask, scale, dropout))
        return by_token(attend_at_once(queries, keys_values, mask.bias, mask.cap, scale, dropout))

    def normalise(self, stream: tf.Tensor, by: Normalisation) -> tf.Tensor:
        if launcher := self._launcher_for(NORM):
            return add_and_normalise(launcher, stream, None, by, False)["normed"]
        return apply_norm(stream, by)

    def add_then_normalise(
        self, stream: tf.Tensor, branch: Branch, by: Normalisation, keeps_sum: bool
    ) -> Residual:
        """With `keeps_sum` (pre-norm) the new stream is the float32 sum. Otherwise it is the normed sum."""
        if launcher := self._launcher_for(NORM):
            found = add_and_normalise(launcher, stream, branch, by, keeps_sum)
            return Residual(found["totals" if keeps_sum else "normed"], found["normed"])
        total = self.add(stream, branch)
        normed = apply_norm(total, by)
        return Residual(total if keeps_sum else normed, normed)

    def add(self, stream: tf.Tensor, branch: Branch) -> tf.Tensor:
        added = tf.cast(with_bias(branch.product, branch.bias), tf.float32)
        if branch.dropout:
            added = branch.dropout(added)
        return tf.cast(stream, tf.float32) + added

    def activate(self, products: list[Product], name: str, dropout: Dropout | None, dtype: str) -> tf.Tensor:
        """Activates the first projection. In a gated MLP, the second one multiplies the result."""
        if launcher := self._launcher_for(ACTIVATION):
            values = tf.concat([product.values for product in products], 1)
            biases = [product.bias for product in products if product.bias is not None]
            bias = tf.concat(biases, 0) if biases else None
            gated = len(products) == 2
            return activate(launcher, values, bias, name, gated, dropout, dtype)
        inner = tf.cast(ACTIVATIONS[name](products[0].biased()), dtype)
        for factor in products[1:]:
            inner *= tf.cast(factor.biased(), dtype)
        return dropout(inner) if dropout else inner

    def cross_entropy(
        self,
        logits: tf.Tensor,
        bias: tf.Tensor | None,
        vocabulary: int,
        labels: tf.Tensor,
        factor: tf.Tensor | None,
    ) -> Scored:
        """Returns each row's loss with its gradient times `factor`, or its argmax if `factor` is None.

        A label of -1 marks a padding row. Columns from `vocabulary` on are padding too.
        """
        if launcher := self._launcher_for(LOSS):
            return cross_entropy(launcher, logits, bias, vocabulary, labels, factor)
        width = logits.shape[1]
        if width > vocabulary:
            hiding = tf.where(tf.range(width) < vocabulary, 0.0, MASK_VALUE)
            bias = hiding if bias is None else bias + hiding
        wide = with_bias(tf.cast(logits, tf.float32), bias)
        losses, gradient = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
            features=wide, labels=tf.maximum(labels, 0)
        )
        real = tf.cast(labels >= 0, tf.float32)
        if factor is None:
            return Scored(losses * real, likeliest=tf.argmax(wide, -1, tf.int32))
        return Scored(losses * real, d_logits=tf.cast(gradient * (real * factor)[:, None], logits.dtype))


PLAIN = Operations()


def by_token(heads: tf.Tensor) -> tf.Tensor:
    """Reshapes [rows, heads, length, head_dim] to [tokens, heads x head_dim]."""
    return tf.reshape(tf.transpose(heads, [0, 2, 1, 3]), [-1, heads.shape[1] * heads.shape[3]])
