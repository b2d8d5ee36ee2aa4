"""Multi-head and grouped-query attention (GQA), with RoPE, QK-norm and a KV cache."""

from dataclasses import replace

import tensorflow as tf

from trainer.layers.attention.disentangled import DisentangledScores
from trainer.layers.attention.masks import AttentionMask, KeysValues, LayerCache
from trainer.layers.attention.plain import attend_to_cache
from trainer.layers.attention.positions import rotate
from trainer.layers.dropout import DropoutRng
from trainer.layers.linear import Linear, fused_linear
from trainer.layers.norm import Norm
from trainer.layers.operations import Operations
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import BlockSpec


class Attention(Module):
    """Returns the attention output before `out`, which the block applies only to the tokens it needs."""

    def __init__(self, scope: Scope, spec: BlockSpec) -> None:
        super().__init__(scope)
        self.spec = spec
        width = spec.hidden_size
        bias = spec.qkv_bias
        self.scale = spec.score_scale or spec.head_dim**-0.5
        query_gain = spec.head_dim**-0.5 / self.scale  # T5 folds the usual scale into the initial weights
        query_width = spec.num_heads * spec.head_dim
        key_width = spec.num_kv_heads * spec.head_dim
        if spec.joined_qkv:
            self.qkv = Linear(scope.at("qkv"), width, 3 * query_width, bias)
        else:
            self.query = Linear(scope.at("query"), width, query_width, bias, gain=query_gain)
            self.key = Linear(scope.at("key"), width, key_width, bias)
            self.value = Linear(scope.at("value"), width, key_width, bias)
        self.out = Linear(scope.at("out"), query_width, width, spec.attention_output_bias)
        if spec.head_norms:
            self.query_norm = Norm(scope.at("query_norm"), spec.head_dim, spec.norm)
            self.key_norm = Norm(scope.at("key_norm"), spec.head_dim, spec.norm)
        if spec.distances:
            self.distances = DisentangledScores(scope.at("distances"), spec, self.query, self.key)

    def project_memory(self, memory: tf.Tensor, rows: tf.Tensor, noise: DropoutRng) -> KeysValues:
        """Projects an encoder's output to keys and values. `noise` must be bound to the encoder's tokens."""
        keys, values = fused_linear([self.key, self.value], memory, noise)
        return self._split_heads(keys, rows), self._split_heads(values, rows)

    def call(
        self,
        hidden: tf.Tensor,
        *,
        attention_mask: AttentionMask,
        noise: DropoutRng,
        operations: Operations,
        memory: KeysValues | None = None,
        cache: LayerCache | None = None,
    ) -> tuple[tf.Tensor, KeysValues]:
        mask = attention_mask  # Keras would take an argument named `mask` for its own.
        rows = tf.shape(mask.key_positions)[0]
        if memory is None:
            queries, keys_values = self._project_self(hidden, rows, mask, noise)
        else:
            queries = self._split_heads(self.query(hidden, noise=noise), rows)
            keys_values = memory
        if cache is not None:
            cache = cache.with_token(keys_values, mask.cache_position)
            return attend_to_cache(queries, cache, mask.bias, mask.cap, self.scale), cache.recent
        spec = self.spec
        if mask.distances and mask.visibility:
            mask = replace(mask, position_bias=self.distances.for_blocks(mask.distances, self.scale, noise))
        elif mask.distances:
            terms = self.distances(
                queries, keys_values[0], distances=mask.distances, scale=self.scale, noise=noise
            )
            mask = replace(mask, bias=mask.bias + terms)
        dropout = noise.attention_dropout(spec.num_heads, mask.key_positions, spec.attention_dropout)
        return operations.attend(queries, keys_values, mask, self.scale, dropout), keys_values

    def _project_self(
        self,
        hidden: tf.Tensor,
        rows: tf.Tensor,
        mask: AttentionMask,
        noise: DropoutRng,
    ) -> tuple[tf.Tensor, KeysValues]:
        if self.spec.joined_qkv:
            projected = tf.split(self.qkv(hidden, noise=noise), 3, axis=1)
        else:
            projected = fused_linear([self.query, self.key, self.value], hidden, noise)
        queries, keys, values = (self._split_heads(each, rows) for each in projected)
        if self.spec.head_norms:
            queries = self.query_norm(queries)
            keys = self.key_norm(keys)
        if mask.rotation is not None:
            queries = rotate(queries, mask.rotation)
            keys = rotate(keys, mask.rotation)
        return queries, (keys, values)

    def _split_heads(self, projected: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        depth = self.spec.head_dim
        heads = tf.reshape(projected, [rows, -1, projected.shape[1] // depth, depth])
        return tf.transpose(heads, [0, 2, 1, 3])
