"""Stateless dropout. A draw depends on what is dropped, never on where it lies in a batch."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf


def _word(value: Any) -> tf.Tensor:
    return tf.constant(value, tf.uint32) if isinstance(value, int) else tf.cast(value, tf.uint32)


def mix(key: tf.Tensor, counter: Any) -> tf.Tensor:
    """Folds a counter into a 32-bit key, with MurmurHash3's finaliser."""
    bits = key + (_word(counter) + _word(1)) * _word(0x9E3779B9)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, _word(shift))) * _word(multiplier)
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, _word(16)))


def _kept(row_keys: tf.Tensor, column_keys: tf.Tensor, rate: float) -> tf.Tensor:
    # Multiply-shift hashing of two mixed, odd keys. The full-size work is one product and one
    # comparison, so a compiler redraws the mask in the backward pass instead of storing it.
    odd = _word(1)
    product = tf.bitwise.bitwise_or(row_keys, odd) * tf.bitwise.bitwise_or(column_keys, odd)
    return product >= _word(int(rate * 2**32))


@dataclass(frozen=True)
class Noise:
    """The randomness of one step at one site. With no `key`, as in evaluation, nothing is dropped."""

    key: tf.Tensor | None = None
    row_keys: tf.Tensor | None = None
    site: str = ""

    @property
    def training(self) -> bool:
        return self.key is not None

    def at(self, name: str | int) -> "Noise":
        return replace(self, site=f"{self.site}/{name}")

    def over(self, examples: tf.Tensor, positions: tf.Tensor | int = 0) -> "Noise":
        """Binds the rows of an activation to their examples and positions within them."""
        if self.key is None:
            return self
        return replace(self, row_keys=tf.reshape(mix(mix(_word(self.key), examples), positions), [-1]))

    def drops(self, rate: float | None) -> bool:
        return self.training and bool(rate)

    def drop(self, values: tf.Tensor, rate: float | None) -> tf.Tensor:
        """Dropout on [rows, features]."""
        if rate is None or not self.drops(rate):
            return values
        rows, columns = self._keys(tf.range(values.shape[-1]))
        kept = _kept(rows[:, None], columns[None, :], rate)
        return values * (tf.cast(kept, values.dtype) * (1 / (1 - rate)))

    def attention_mask(self, heads: int, key_positions: tf.Tensor, rate: float) -> tf.Tensor:
        """Which of the [rows, heads, queries, keys] attention weights are kept."""
        rows, columns = self._keys(key_positions)
        rows = mix(tf.reshape(rows, [tf.shape(key_positions)[0], 1, -1, 1]), tf.range(heads)[:, None, None])
        return _kept(rows, columns[:, None, None, :], rate)

    def _keys(self, columns: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        site = zlib.crc32(self.site.encode())
        return mix(self.row_keys, site), mix(_word(site), columns)
