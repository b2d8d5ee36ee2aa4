"""One site's dropout, in the form that both the plain maths and the kernels take."""

from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class Dropout:
    """A value is kept where the product of its row's and its column's key reaches the threshold.

    That is multiply-shift hashing of two mixed, odd 32-bit keys. The full-size work is one product and
    one comparison, so the backward pass draws the mask again instead of storing it.
    """

    row_keys: tf.Tensor
    column_keys: tf.Tensor
    rate: float

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**32)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate)

    def kept(self, row_keys: tf.Tensor, column_keys: tf.Tensor) -> tf.Tensor:
        """Returns the keep mask. The two arrays of keys must broadcast against each other."""
        return row_keys * column_keys >= tf.constant(self.threshold, tf.uint32)

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        """Applies it to [rows, features]."""
        kept = self.kept(self.row_keys[:, None], self.column_keys[None, :])
        return values * (tf.cast(kept, values.dtype) * self.gain)


def key_operands(dropout: Dropout | None) -> dict[str, tf.Tensor | None]:
    if dropout is None:
        return {"row_keys": None, "column_keys": None}
    return {"row_keys": dropout.row_keys, "column_keys": dropout.column_keys}


def rate_constants(dropout: Dropout | None) -> dict[str, float]:
    if dropout is None:
        return {"threshold": 0, "gain": 1.0}
    return {"threshold": dropout.threshold, "gain": dropout.gain}
