"""LayerNorm and RMSNorm."""

import tensorflow as tf

from trainer.kernels.norm.call import Normalisation
from trainer.layers.linear import with_bias
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import NormSpec


class Norm(Module):
    """LayerNorm or RMSNorm. It computes in float32 and returns the compute type."""

    def __init__(self, scope: Scope, width: int, spec: NormSpec) -> None:
        super().__init__(scope)
        self.spec = spec
        self.weight = self.add_parameter("weight", (width,), mean=1.0 - spec.offset)
        self.bias = self.add_parameter("bias", (width,)) if spec.centred and spec.bias else None

    @property
    def normalisation(self) -> Normalisation:
        spec = self.spec
        weight = tf.add(self.weight, spec.offset) if spec.offset else self.weight
        # `apply_norm` subtracts the mean only if there is a bias, so pass zeros.
        shift = tf.zeros(self.weight.shape) if spec.centred and not spec.bias else self.bias
        return Normalisation(weight, shift, spec.epsilon, self.scope.dtype)

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return apply_norm(values, self.normalisation)


def apply_norm(values: tf.Tensor, by: Normalisation) -> tf.Tensor:
    values = tf.cast(values, tf.float32)
    if by.shift is not None:
        values -= tf.reduce_mean(values, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(values), -1, keepdims=True)
    values = values * tf.math.rsqrt(variance + by.epsilon) * by.weight
    return tf.cast(with_bias(values, by.shift), by.dtype)
