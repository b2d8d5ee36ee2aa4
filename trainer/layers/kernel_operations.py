"""The methods of `Operations` on our Triton kernels. Those not in `kernels` fall back to TensorFlow."""

from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.kernels import ACTIVATION, ATTENTION, LOSS, NORM
from trainer.kernels.activation import call as activation
from trainer.kernels.attention import call as attention
from trainer.kernels.attention.call import Intervals
from trainer.kernels.dropout.call import Dropout
from trainer.kernels.launch import Launcher
from trainer.kernels.loss import call as loss
from trainer.kernels.loss.call import Scored
from trainer.kernels.norm import call as norm
from trainer.kernels.norm.call import Branch, Normalisation
from trainer.layers.attention.masks import AttentionMask, KeysValues
from trainer.layers.linear import Product
from trainer.layers.operations import Operations, Residual, by_token


@dataclass(frozen=True)
class KernelOperations(Operations):
    """Tensors that were split from one matmul are concatenated again for a kernel. XLA cancels both ops."""

    launcher: Launcher
    kernels: tuple[str, ...] = ()

    def without(self, kernel: str) -> "KernelOperations":
        return replace(self, kernels=tuple(each for each in self.kernels if each != kernel))

    def intervals(self, visible: tf.Tensor) -> Intervals | None:
        return Intervals.of(visible) if ATTENTION in self.kernels else None

    def attend(
        self,
        queries: tf.Tensor,
        keys_values: KeysValues,
        mask: AttentionMask,
        scale: float,
        dropout: Dropout | None,
    ) -> tf.Tensor:
        if mask.intervals is None:
            return super().attend(queries, keys_values, mask, scale, dropout)
        keys, values = keys_values
        heads = attention.Heads(queries.shape[1], keys.shape[1], queries.shape[3], scale)
        if mask.is_cross:
            projections = [by_token(queries), tf.concat([by_token(keys), by_token(values)], 1)]
        else:
            projections = [tf.concat([by_token(queries), by_token(keys), by_token(values)], 1)]
        return attention.attend(self.launcher, projections, heads, mask.intervals, dropout)

    def normalise(self, stream: tf.Tensor, by: Normalisation) -> tf.Tensor:
        if NORM not in self.kernels:
            return super().normalise(stream, by)
        return norm.add_and_normalise(self.launcher, stream, None, by, False)["normed"]

    def add_then_normalise(
        self, stream: tf.Tensor, branch: Branch, by: Normalisation, keeps_sum: bool
    ) -> Residual:
        if NORM not in self.kernels:
            return super().add_then_normalise(stream, branch, by, keeps_sum)
        found = norm.add_and_normalise(self.launcher, stream, branch, by, keeps_sum)
        return Residual(found["totals" if keeps_sum else "normed"], found["normed"])

    def activate(self, products: list[Product], name: str, dropout: Dropout | None, dtype: str) -> tf.Tensor:
        if ACTIVATION not in self.kernels:
            return super().activate(products, name, dropout, dtype)
        values = tf.concat([product.values for product in products], 1)
        biases = [product.bias for product in products if product.bias is not None]
        bias = tf.concat(biases, 0) if biases else None
        gated = len(products) == 2
        return activation.activate(self.launcher, values, bias, name, gated, dropout, dtype)

    def cross_entropy(
        self,
        logits: tf.Tensor,
        bias: tf.Tensor | None,
        vocabulary: int,
        labels: tf.Tensor,
        factor: tf.Tensor | None,
    ) -> Scored:
        if LOSS not in self.kernels:
            return super().cross_entropy(logits, bias, vocabulary, labels, factor)
        return loss.cross_entropy(self.launcher, logits, bias, vocabulary, labels, factor)
