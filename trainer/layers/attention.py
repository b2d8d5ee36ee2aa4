"""Multi-head attention over packed rows, with grouped queries and a fixed-size key-value cache."""

from dataclasses import dataclass

import tensorflow as tf

from trainer.layers.basic import Dense, project_together
from trainer.layers.fused_attention import Kernel
from trainer.layers.noise import Noise
from trainer.layers.parameters import Part, Site
from trainer.layers.positions import Rotation, rotate
from trainer.layers.spec import BlockSpec

KeysValues = tuple[tf.Tensor, tf.Tensor]  # each [rows, key heads, length, depth]

# Finite, so that a query with no key to see gets an even spread and not NaN.
HIDDEN = -1e9


@dataclass(frozen=True)
class View:
    """What queries may see."""

    bias: tf.Tensor  # float32 [rows, 1 or heads, queries, keys], added to the scores
    key_positions: tf.Tensor  # [rows, keys]
    rotation: Rotation | None = None
    slot: tf.Tensor | None = None  # while generating, where the new token goes in the cache
    fused: Kernel | None = None  # takes the place of the bias and of the plain path


def attend(
    queries: tf.Tensor, seen: KeysValues, view: View, noise: Noise, dropout: float | None
) -> tf.Tensor:
    """Softmax attention of scaled [rows, heads, length, depth] queries."""
    keys, values = seen
    if view.fused:
        return view.fused(queries, keys, values, dropout or 0.0, noise.site)
    heads, key_heads, depth = queries.shape[1], keys.shape[1], queries.shape[3]
    rows, length = tf.shape(queries)[0], tf.shape(queries)[2]

    def regroup(tensor: tf.Tensor, count: int) -> tf.Tensor:
        # Heads that share keys are laid end to end, so that keys are never repeated.
        return tensor if heads == key_heads else tf.reshape(tensor, [rows, count, -1, tf.shape(tensor)[3]])

    scores = regroup(tf.matmul(regroup(queries, key_heads), keys, transpose_b=True), heads)
    weights = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32) + view.bias), values.dtype)
    if dropout and noise.drops(dropout):
        weights *= tf.cast(noise.attention_mask(heads, view.key_positions, dropout), weights.dtype)
        values *= 1 / (1 - dropout)
    return tf.reshape(tf.matmul(regroup(weights, key_heads), values), [rows, heads, length, depth])


class Attention(Part):
    def __init__(self, site: Site, spec: BlockSpec) -> None:
        super().__init__(site)
        self.spec = spec
        width, bias = spec.width, spec.attention_bias
        query_width, key_width = spec.heads * spec.head_size, spec.key_heads * spec.head_size
        if spec.joined_qkv:
            self.qkv = Dense(site.at("qkv"), width, 3 * query_width, bias)
        else:
            gain = 1.0 if spec.scaled_attention else spec.head_size**-0.5
            self.query = Dense(site.at("query"), width, query_width, bias, gain)
            self.key = Dense(site.at("key"), width, key_width, bias)
            self.value = Dense(site.at("value"), width, key_width, bias)
        self.out = Dense(site.at("out"), query_width, width, bias)

    def remember(self, memory: tf.Tensor, rows: tf.Tensor) -> KeysValues:
        """The keys and values of an encoder's output."""
        keys, values = project_together([self.key, self.value], memory)
        return self._split_heads(keys, rows), self._split_heads(values, rows)

    def call(
        self,
        hidden: tf.Tensor,
        *,
        view: View,
        noise: Noise,
        memory: KeysValues | None = None,
        cache: KeysValues | None = None,
    ) -> tuple[tf.Tensor, KeysValues]:
        rows = tf.shape(view.key_positions)[0]
        if memory is None:
            queries, seen = self._project_self(hidden, rows, view, cache)
        else:
            queries, seen = self._split_heads(self.query(hidden), rows), memory
        if self.spec.scaled_attention:
            queries *= self.spec.head_size**-0.5
        mixed = attend(queries, seen, view, noise, self.spec.attention_dropout)
        joined = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, self.spec.heads * self.spec.head_size])
        return self.out(joined), seen

    def _project_self(
        self, hidden: tf.Tensor, rows: tf.Tensor, view: View, cache: KeysValues | None
    ) -> tuple[tf.Tensor, KeysValues]:
        if self.spec.joined_qkv:
            projected = tf.split(self.qkv(hidden), 3, axis=1)
        else:
            projected = project_together([self.query, self.key, self.value], hidden)
        queries, keys, values = (self._split_heads(each, rows) for each in projected)
        if view.rotation is not None:
            queries, keys = rotate(queries, view.rotation), rotate(keys, view.rotation)
        if cache is not None:
            here = (tf.range(tf.shape(cache[0])[2]) == view.slot)[:, None]
            keys, values = tf.where(here, keys, cache[0]), tf.where(here, values, cache[1])
        return queries, (keys, values)

    def _split_heads(self, projected: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        depth = self.spec.head_size
        heads = tf.reshape(projected, [rows, -1, projected.shape[1] // depth, depth])
        return tf.transpose(heads, [0, 2, 1, 3])
