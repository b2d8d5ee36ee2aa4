"""Multi-head and grouped-query attention (GQA), with RoPE, QK-norm and a static KV cache."""

from dataclasses import replace

import tensorflow as tf

from trainer.layers.attention.disentangled import DistanceScores
from trainer.layers.attention.masks import KeysValues, View
from trainer.layers.attention.positions import rotate
from trainer.layers.basic import Dense, Norm, project_together
from trainer.layers.dropout import DropoutRng
from trainer.layers.operations import Operations
from trainer.layers.parameters import Part, Site
from trainer.layers.spec import BlockSpec


class Attention(Part):
    """Returns the attention output before `out`, which the block applies only to the tokens it needs."""

    def __init__(self, site: Site, spec: BlockSpec) -> None:
        super().__init__(site)
        self.spec = spec
        width = spec.width
        bias = spec.qkv_bias
        self.scale = spec.score_scale or spec.head_size**-0.5
        query_gain = spec.head_size**-0.5 / self.scale  # T5 folds the usual scale into the initial weights
        query_width = spec.heads * spec.head_size
        key_width = spec.key_heads * spec.head_size
        if spec.joined_qkv:
            self.qkv = Dense(site.at("qkv"), width, 3 * query_width, bias)
        else:
            self.query = Dense(site.at("query"), width, query_width, bias, gain=query_gain)
            self.key = Dense(site.at("key"), width, key_width, bias)
            self.value = Dense(site.at("value"), width, key_width, bias)
        self.out = Dense(site.at("out"), query_width, width, spec.attention_output_bias)
        if spec.head_norms:
            self.query_norm = Norm(site.at("query_norm"), spec.head_size, spec.norm)
            self.key_norm = Norm(site.at("key_norm"), spec.head_size, spec.norm)
        if spec.distances:
            self.distances = DistanceScores(site.at("distances"), spec, self.query, self.key)

    def remember(self, memory: tf.Tensor, rows: tf.Tensor, noise: DropoutRng) -> KeysValues:
        """Projects an encoder's output to keys and values. `noise` must be bound to the encoder's tokens."""
        keys, values = project_together([self.key, self.value], memory, noise)
        return self._split_heads(keys, rows), self._split_heads(values, rows)

    def call(
        self,
        hidden: tf.Tensor,
        *,
        view: View,
        noise: DropoutRng,
        operations: Operations,
        memory: KeysValues | None = None,
        cache: KeysValues | None = None,
    ) -> tuple[tf.Tensor, KeysValues]:
        rows = tf.shape(view.key_positions)[0]
        if memory is None:
            queries, seen = self._project_self(hidden, rows, view, noise, cache)
        else:
            queries = self._split_heads(self.query(hidden, noise=noise), rows)
            seen = memory
        spec = self.spec
        if view.distances is not None:
            terms = self.distances(queries, seen[0], distances=view.distances, scale=self.scale, noise=noise)
            view = replace(view, bias=view.bias + terms)
        dropout = noise.attention_dropout(spec.heads, view.key_positions, spec.attention_dropout)
        return operations.attend(queries, seen, view, self.scale, dropout), seen

    def _project_self(
        self, hidden: tf.Tensor, rows: tf.Tensor, view: View, noise: DropoutRng, cache: KeysValues | None
    ) -> tuple[tf.Tensor, KeysValues]:
        if self.spec.joined_qkv:
            projected = tf.split(self.qkv(hidden, noise=noise), 3, axis=1)
        else:
            projected = project_together([self.query, self.key, self.value], hidden, noise)
        queries, keys, values = (self._split_heads(each, rows) for each in projected)
        if self.spec.head_norms:
            queries = self.query_norm(queries)
            keys = self.key_norm(keys)
        if view.rotation is not None:
            queries = rotate(queries, view.rotation)
            keys = rotate(keys, view.rotation)
        if cache is not None:
            here = (tf.range(tf.shape(cache[0])[2]) == view.slot)[:, None]
            keys = tf.where(here, keys, cache[0])
            values = tf.where(here, values, cache[1])
        return queries, (keys, values)

    def _split_heads(self, projected: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        depth = self.spec.head_size
        heads = tf.reshape(projected, [rows, -1, projected.shape[1] // depth, depth])
        return tf.transpose(heads, [0, 2, 1, 3])
