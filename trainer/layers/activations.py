"""The activation functions, under transformers' names for them."""

from collections.abc import Callable

import tensorflow as tf


def _gelu_tanh(values: tf.Tensor) -> tf.Tensor:
    # The cube overflows float16 for inputs above 40, which would make the gradient NaN.
    wide = tf.cast(values, tf.float32)
    return tf.cast(wide * tf.sigmoid(wide * (1.5957691216 + 0.0713548163 * tf.square(wide))), values.dtype)


def _gelu(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.nn.gelu(tf.cast(values, tf.float32)), values.dtype)


def _silu(values: tf.Tensor) -> tf.Tensor:
    return values * tf.sigmoid(values)


ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": _gelu,
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "relu": tf.nn.relu,
    "silu": _silu,
    "swish": _silu,
    "tanh": tf.tanh,
}


def soft_capped(values: tf.Tensor, cap: float | None) -> tf.Tensor:
    return values if cap is None else cap * tf.tanh(values / cap)
