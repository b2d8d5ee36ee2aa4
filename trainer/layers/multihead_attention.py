"""Multi-head and grouped-query attention (GQA), with RoPE, QK-norm and a KV cache."""

from dataclasses import replace

import tensorflow as tf

from trainer.kernels.norm.call import Normalisation
from trainer.layers.attention.disentangled import DisentangledScores
from trainer.layers.attention.masks import AttentionMask, KeysValues, LayerCache
from trainer.layers.attention.plain import attend_to_cache
from trainer.layers.attention.positions import rotate
from trainer.layers.dropout import DropoutRng
from trainer.layers.linear import Linear, fused_linear
from trainer.layers.norm import Norm, apply_norm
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
            self.inputs = [Linear(scope.at("qkv"), width, 3 * query_width, bias)]
        else:
            outputs = query_width * (2 if spec.gated_attention else 1)
            self.query = Linear(scope.at("query"), width, outputs, bias, gain=query_gain)
            names = [] if spec.reuses_keys_values else ["key"] if spec.keys_as_values else ["key", "value"]
            self.inputs = [self.query, *(Linear(scope.at(name), width, key_width, bias) for name in names)]
        self.out = Linear(scope.at("out"), query_width, width, spec.attention_output_bias)
        if spec.head_norms:
            self.query_norm = Norm(scope.at("query_norm"), spec.head_dim, spec.norm)
        if spec.head_norms and not spec.reuses_keys_values:
            self.key_norm = Norm(scope.at("key_norm"), spec.head_dim, spec.norm)
        if spec.distances:
            self.distances = DisentangledScores(scope.at("distances"), spec, *self.inputs[:2])

    def project_memory(self, memory: tf.Tensor, rows: tf.Tensor, noise: DropoutRng) -> KeysValues:
        """Projects an encoder's output to keys and values. `noise` must be bound to the encoder's tokens."""
        keys, values = fused_linear(self.inputs[1:], memory, noise)
        return self._split_heads(keys, rows), self._split_heads(values, rows)

    def call(
        self,
        hidden: tf.Tensor,
        *,
        attention_mask: AttentionMask,
        noise: DropoutRng,
        operations: Operations,
        given: KeysValues | None = None,
        cache: LayerCache | None = None,
    ) -> tuple[tf.Tensor, KeysValues]:
        """`given` has the keys and values of an encoder, or of the layer whose own this one reuses."""
        mask = attention_mask  # Keras would take an argument named `mask` for its own.
        rows = tf.shape(mask.key_positions)[0]
        projected = fused_linear(self.inputs[:1] if given else self.inputs, hidden, noise)
        if self.spec.joined_qkv:
            projected = tf.split(projected[0], 3, axis=1)
        queries, gate = self._make_queries(projected[0], rows, mask)
        keys_values = given or self._make_keys_values(projected[1:], rows, mask)
        if cache is None:
            mixed = self._attend(queries, keys_values, mask, noise, operations)
        else:
            cache = (
                replace(cache, recent=given) if given else cache.with_token(keys_values, mask.cache_position)
            )
            mixed = attend_to_cache(queries, cache, mask.bias, mask.cap, self.scale)
            keys_values = cache.recent
        return mixed if gate is None else mixed * tf.sigmoid(gate), keys_values

    def _attend(
        self,
        queries: tf.Tensor,
        keys_values: KeysValues,
        mask: AttentionMask,
        noise: DropoutRng,
        operations: Operations,
    ) -> tf.Tensor:
        spec = self.spec
        if mask.distances and mask.visibility:
            mask = replace(mask, position_bias=self.distances.for_blocks(mask.distances, self.scale, noise))
        elif mask.distances:
            terms = self.distances(
                queries, keys_values[0], distances=mask.distances, scale=self.scale, noise=noise
            )
            mask = replace(mask, bias=mask.bias + terms)
        dropout = noise.attention_dropout(spec.num_heads, mask.key_positions, spec.attention_dropout)
        return operations.attend(queries, keys_values, mask, self.scale, dropout)

    def _make_queries(
        self, projected: tf.Tensor, rows: tf.Tensor, mask: AttentionMask
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the queries, and the gate for the output if there is one."""
        spec = self.spec
        gate = None
        if spec.gated_attention:
            halves = tf.unstack(tf.reshape(projected, [-1, spec.num_heads, 2, spec.head_dim]), axis=2)
            projected, gate = (tf.reshape(half, [-1, spec.num_heads * spec.head_dim]) for half in halves)
        queries = self._split_heads(projected, rows)
        if spec.head_norms:
            queries = self.query_norm(queries)
        return queries if mask.rotation is None else rotate(queries, mask.rotation), gate

    def _make_keys_values(
        self, projected: list[tf.Tensor], rows: tf.Tensor, mask: AttentionMask
    ) -> KeysValues:
        spec = self.spec
        keys = self._split_heads(projected[0], rows)
        values = keys if spec.keys_as_values else self._split_heads(projected[1], rows)
        if spec.head_norms:
            keys = self.key_norm(keys)
        if spec.value_norm:
            values = apply_norm(values, Normalisation(1.0, None, spec.norm.epsilon, self.scope.dtype))
        return keys if mask.rotation is None else rotate(keys, mask.rotation), values

    def _split_heads(self, projected: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        depth = self.spec.head_dim
        heads = tf.reshape(projected, [rows, -1, projected.shape[1] // depth, depth])
        return tf.transpose(heads, [0, 2, 1, 3])
