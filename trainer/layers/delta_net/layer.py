"""Gated DeltaNet: a short causal convolution, the gated delta rule, and a gated norm.

It takes the place of a block's self-attention. Both the convolution and the state start afresh at each
packed example.
"""

from dataclasses import replace

import tensorflow as tf

from trainer.layers.activations import ACTIVATIONS
from trainer.layers.attention.masks import AttentionMask, KeysValues, LayerCache
from trainer.layers.delta_net.rule import DeltaInputs, chunked_delta_rule, step_delta_rule
from trainer.layers.dropout import DropoutRng
from trainer.layers.linear import Linear, fused_linear
from trainer.layers.norm import Norm
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import BlockSpec


def _unit_length(vectors: tf.Tensor) -> tf.Tensor:
    return vectors * tf.math.rsqrt(tf.reduce_sum(tf.square(vectors), -1, keepdims=True) + 1e-6)


class GatedDeltaNet(Module):
    """In place of keys and values, generation caches the convolution's latest inputs and the state."""

    def __init__(self, scope: Scope, block: BlockSpec) -> None:
        super().__init__(scope)
        assert block.delta_net
        self.spec = spec = block.delta_net
        self.activation = block.activation

        def projection(name: str, outputs: int) -> Linear:
            return Linear(scope.at(name), block.hidden_size, outputs, bias=False)

        self.qkv = projection("qkv", spec.channels)
        self.gate = projection("gate", spec.value_features)
        self.rate = projection("rate", spec.value_heads)
        self.decay = projection("decay", spec.value_heads)
        self.filters = self.add_parameter("filters", (spec.channels, 1, spec.filter_size), std=0.02)
        self.log_decay_scale = self.add_parameter("log_decay_scale", (spec.value_heads,), mean=1.5, std=0.5)
        self.decay_bias = self.add_parameter("decay_bias", (spec.value_heads,), mean=1.0)
        self.norm = Norm(scope.at("norm"), spec.value_dim, replace(block.norm, offset=0.0))
        self.out = Linear(scope.at("out"), spec.value_features, block.hidden_size, bias=False)

    def call(
        self,
        hidden: tf.Tensor,
        *,
        attention_mask: AttentionMask,
        noise: DropoutRng,
        cache: LayerCache | None = None,
    ) -> tuple[tf.Tensor, KeysValues]:
        """Returns the output before `out`. With `attention_mask.filled`, the cache is of that many tokens."""
        spec = self.spec
        positions = attention_mask.key_positions
        rows = tf.shape(positions)[0]
        qkv, gate, rate, decay = fused_linear([self.qkv, self.gate, self.rate, self.decay], hidden, noise)
        qkv = tf.reshape(tf.cast(qkv, tf.float32), [rows, -1, spec.channels])
        if cache is None:
            window = tf.pad(qkv, [[0, 0], [spec.filter_size - 1, 0], [0, 0]])
        else:
            window = tf.concat([cache.recent[0][:, 0], qkv], 1)
        inputs = self._prepare(self._convolve(window, positions), rate, decay)
        filled = attention_mask.filled
        if cache is None:
            mixed, state = self._run_rows(inputs, positions, filled)
        else:
            mixed, state = step_delta_rule(inputs, cache.recent[1])
        if filled is None:
            latest = window[:, 1 - spec.filter_size :]
        else:
            latest = tf.gather(window, filled[:, None] + tf.range(spec.filter_size - 1), batch_dims=1)
        normed = tf.reshape(self.norm(mixed), [-1, spec.value_features])
        return normed * ACTIVATIONS["silu"](gate), (latest[:, None], state)

    def _convolve(self, window: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        """`window` has each row's tokens after `filter_size - 1` earlier ones."""
        size = self.spec.filter_size
        length = tf.shape(positions)[1]
        filters = tf.unstack(tf.reshape(self.filters, [-1, size]), axis=1)
        terms = []
        for distance, weights in enumerate(reversed(filters)):
            start = size - 1 - distance
            term = window[:, start : start + length] * weights
            terms.append(term * tf.cast(positions >= distance, tf.float32)[..., None] if distance else term)
        return ACTIVATIONS[self.activation](tf.add_n(terms))

    def _prepare(self, convolved: tf.Tensor, rate: tf.Tensor, decay: tf.Tensor) -> DeltaInputs:
        spec = self.spec
        rows = tf.shape(convolved)[0]

        def by_head(tensor: tf.Tensor, heads: int, features: int) -> tf.Tensor:
            return tf.reshape(tensor, [rows, -1, heads, features])

        def for_value_heads(tensor: tf.Tensor) -> tf.Tensor:
            vectors = _unit_length(by_head(tensor, spec.key_heads, spec.key_dim))
            copies = tf.concat([vectors] * (spec.value_heads // spec.key_heads), -1)
            return by_head(copies, spec.value_heads, spec.key_dim)

        key_features = spec.key_heads * spec.key_dim
        queries, keys, values = tf.split(convolved, [key_features, key_features, spec.value_features], -1)
        steps = tf.nn.softplus(tf.cast(decay, tf.float32) + self.decay_bias)
        return DeltaInputs(
            queries=for_value_heads(queries) * spec.key_dim**-0.5,
            keys=for_value_heads(keys),
            values=by_head(values, spec.value_heads, spec.value_dim),
            log_decays=by_head(-tf.exp(self.log_decay_scale) * steps, spec.value_heads, 1),
            rates=by_head(tf.sigmoid(tf.cast(rate, tf.float32)), spec.value_heads, 1),
        )

    @staticmethod
    def _run_rows(
        inputs: DeltaInputs, positions: tf.Tensor, filled: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if filled is None:
            return chunked_delta_rule(inputs, positions == 0)
        # The tokens after the cached ones must leave the state as it is.
        is_cached = tf.range(tf.shape(positions)[1]) < filled[:, None]
        kept = tf.cast(is_cached, tf.float32)[..., None, None]
        inputs = inputs._replace(log_decays=inputs.log_decays * kept, rates=inputs.rates * kept)
        return chunked_delta_rule(inputs, is_cached & (positions == 0))
