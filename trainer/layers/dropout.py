"""Stateless dropout. A mask depends on the example and the position, never on the batch's layout."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from trainer.kernels.dropout.call import Dropout


def _word(value: Any) -> tf.Tensor:
    return tf.constant(value, tf.uint32) if isinstance(value, int) else tf.cast(value, tf.uint32)


def mix(key: tf.Tensor, counter: Any) -> tf.Tensor:
    """Folds a counter into a 32-bit key, with MurmurHash3's finaliser."""
    bits = key + (_word(counter) + _word(1)) * _word(0x9E3779B9)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, _word(shift))) * _word(multiplier)
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, _word(16)))


def _odd(keys: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_or(keys, _word(1))


def hash_site(site: str) -> int:
    return zlib.crc32(site.encode())


@dataclass(frozen=True)
class DropoutRng:
    """Dropout's random state for one step, at one named site. Without a `key`, nothing is dropped."""

    key: tf.Tensor | None = None
    row_keys: tf.Tensor | None = None
    site: str = ""
    site_key: Callable[[str], int | tf.Tensor] = hash_site  # a shared block graph overrides this

    @property
    def training(self) -> bool:
        return self.key is not None

    def at(self, name: str | int) -> "DropoutRng":
        return replace(self, site=f"{self.site}/{name}")

    def over(self, examples: tf.Tensor, positions: tf.Tensor | int = 0) -> "DropoutRng":
        """Binds the rows of an activation to their examples and positions within them."""
        if self.key is None:
            return self
        return replace(self, row_keys=tf.reshape(mix(mix(_word(self.key), examples), positions), [-1]))

    def taken(self, rows: tf.Tensor) -> "DropoutRng":
        """Narrows it to the given rows of the activation that it is bound to."""
        if self.key is None:
            return self
        return replace(self, row_keys=tf.gather(self.row_keys, rows))

    def drop(self, values: tf.Tensor, rate: float | None) -> tf.Tensor:
        """Applies dropout to [rows, features]."""
        dropout = self.dropout(values.shape[-1], rate)
        return dropout(values) if dropout else values

    def dropout(self, width: int, rate: float | None) -> Dropout | None:
        """Returns the dropout for rows of `width` features, or None if nothing is dropped."""
        if not (self.training and rate):
            return None
        return Dropout(_odd(self._row_keys_here()), self._column_keys(tf.range(width)), rate)

    def attention_dropout(self, heads: int, key_positions: tf.Tensor, rate: float | None) -> Dropout | None:
        """Returns attention's dropout, with [heads, query tokens] row keys and [key tokens] column keys."""
        if not (self.training and rate):
            return None
        row_keys = mix(self._row_keys_here()[None], tf.range(heads)[:, None])
        return Dropout(_odd(row_keys), self._column_keys(tf.reshape(key_positions, [-1])), rate)

    def _row_keys_here(self) -> tf.Tensor:
        return mix(self.row_keys, self.site_key(self.site))

    def _column_keys(self, columns: tf.Tensor) -> tf.Tensor:
        return _odd(mix(_word(self.site_key(self.site)), columns))


NO_DROPOUT = DropoutRng()
