"""Builds the attention masks, RoPE angles and relative biases that all layers of a stack share."""

from dataclasses import replace

import tensorflow as tf

from trainer.layers.attention.disentangled import RelativeEmbedding
from trainer.layers.attention.masks import AttentionMask, LayerType, Segments, attention_allowed, mask_to_bias
from trainer.layers.attention.positions import RelativeBias
from trainer.layers.operations import PLAIN, Operations
from trainer.layers.parameters import Module, Scope
from trainer.models.spec import StackSpec


def _for_kernel(
    mask: AttentionMask, visible: tf.Tensor, needed: tf.Tensor, operations: Operations
) -> AttentionMask:
    """Switches to the kernel's form of mask, if any. The kernel returns zeros for queries not `needed`."""
    intervals = operations.intervals(visible & needed[:, :, None])
    return mask if intervals is None else replace(mask, bias=None, intervals=intervals)


def cross_attention_mask(queries: Segments, keys: Segments, operations: Operations = PLAIN) -> AttentionMask:
    """The mask for a decoder's attention to its encoder."""
    visible = attention_allowed(queries, keys, causal=False)
    mask = AttentionMask(mask_to_bias(visible), keys.positions, is_cross=True)
    return _for_kernel(mask, visible, queries.examples >= 0, operations)


def _is_read(tokens: Segments, read: tf.Tensor) -> tf.Tensor:
    reads = tf.math.unsorted_segment_sum(tf.ones_like(read), read, tf.size(tokens.examples))
    return tf.reshape(reads > 0, tf.shape(tokens.examples))


class MaskBuilder(Module):
    """Builds self-attention masks. It owns the learnt relative position weights, if the model has any."""

    def __init__(self, scope: Scope, spec: StackSpec) -> None:
        super().__init__(scope)
        self.spec = spec
        block = spec.block
        if spec.relative_buckets:
            sizes = (spec.relative_buckets, spec.relative_max_distance, block.num_heads, block.hidden_size)
            self.relative = RelativeBias(scope.at("relative"), *sizes, spec.causal)
        if block.distances:
            self.distances = RelativeEmbedding(scope.at("distances"), block.distances, block)

    def for_sequences(
        self,
        layer_type: LayerType,
        tokens: Segments,
        operations: Operations = PLAIN,
        read: tf.Tensor | None = None,
    ) -> AttentionMask:
        """The mask for whole sequences. If `read` is given, only those tokens' outputs must be right."""
        spec = self.spec
        mask, visible = self._build(layer_type, tokens, tokens)
        # Within an example, relative positions equal distances along the row, so all rows share a bias.
        length = tf.shape(tokens.positions)[1]
        if spec.relative_buckets:
            along = tf.range(length)[None]
            mask = replace(mask, bias=mask.bias + self.relative.between(along, along))
        if spec.block.distances:
            mask = replace(mask, distances=self.distances.within(length))
        if spec.alters_scores:
            return mask
        needed = tokens.examples >= 0
        if read is not None and operations.kernels:
            needed &= _is_read(tokens, read)
        return _for_kernel(mask, visible, needed, operations)

    def for_cache(
        self, layer_type: LayerType, newest: Segments, cached: Segments, cache_position: tf.Tensor
    ) -> AttentionMask:
        """The mask for one generated token, which goes to `cache_position` in the KV cache."""
        mask, _ = self._build(layer_type, newest, cached)
        if self.spec.relative_buckets:
            mask = replace(mask, bias=mask.bias + self.relative.between(newest.positions, cached.positions))
        return replace(mask, cache_position=cache_position)

    def _build(
        self, layer_type: LayerType, queries: Segments, keys: Segments
    ) -> tuple[AttentionMask, tf.Tensor]:
        visible = attention_allowed(queries, keys, self.spec.causal, layer_type.max_distance)
        rotation = layer_type.rotary.at(queries.positions) if layer_type.rotary else None
        return AttentionMask(
            mask_to_bias(visible), keys.positions, rotation, cap=self.spec.block.score_cap
        ), visible
