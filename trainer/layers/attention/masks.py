"""Which token may see which, and that answer in the forms that attention takes it."""

from dataclasses import dataclass

import tensorflow as tf

from trainer.kernels.attention.call import Intervals
from trainer.layers.attention.disentangled import Distances
from trainer.layers.attention.positions import Rotary, Rotation

KeysValues = tuple[tf.Tensor, tf.Tensor]  # each [rows, key heads, length, depth]

# Finite, so that a query with no key to see gets an even spread and not NaN.
HIDDEN = -1e9


@dataclass(frozen=True)
class Places:
    """Where [rows, length] tokens stand: in which example, with -1 for padding, and how far into it."""

    examples: tf.Tensor
    positions: tf.Tensor


@dataclass(frozen=True)
class Sight:
    """What may differ between the layers of one stack."""

    reach: int | None = None  # the furthest that a token sees
    rotary: Rotary | None = None


def visibility(queries: Places, keys: Places, causal: bool, reach: int | None = None) -> tf.Tensor:
    """[rows, queries, keys]. The one rule: the bias, the kernel's intervals and generation all follow it."""
    visible = queries.examples[:, :, None] == keys.examples[:, None, :]
    if causal:
        visible &= queries.positions[:, :, None] >= keys.positions[:, None, :]
    if reach is not None:
        visible &= tf.abs(queries.positions[:, :, None] - keys.positions[:, None, :]) <= reach
    return visible


def bias_for(visible: tf.Tensor) -> tf.Tensor:
    return tf.where(visible, 0.0, HIDDEN)[:, None]


@dataclass(frozen=True)
class View:
    bias: tf.Tensor  # float32 [rows, 1 or heads, queries, keys], added to the scores; None with intervals
    key_positions: tf.Tensor  # [rows, keys]
    rotation: Rotation | None = None
    slot: tf.Tensor | None = None  # while generating, where the new token goes in the cache
    intervals: Intervals | None = None  # the same as the bias, for the kernel; None if that cannot serve
    across: bool = False  # whether the keys are other tokens than the queries
    cap: float | None = None  # a soft one, on the scores before the bias
    distances: Distances | None = None
