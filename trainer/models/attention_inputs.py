"""Builds the attention masks, RoPE angles and relative biases that all layers of a stack share."""

from dataclasses import replace

import tensorflow as tf

from trainer.kernels import ATTENTION
from trainer.kernels.attention.call import LARGEST_DEPTH
from trainer.layers.attention.disentangled import RelativeEmbedding
from trainer.layers.attention.masks import AttentionMask, LayerType, Segments, Visibility
from trainer.layers.attention.positions import RelativeBias
from trainer.layers.operations import PLAIN, Operations
from trainer.layers.parameters import Module, Scope
from trainer.models.spec import StackSpec


def cross_attention_mask(queries: Segments, keys: Segments, operations: Operations = PLAIN) -> AttentionMask:
    """The mask for a decoder's attention to its encoder."""
    return operations.mask(Visibility(queries, keys, is_cross=True))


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
        block = layer_type.block or spec.block
        if block.delta_net:
            return AttentionMask(None, tokens.positions)
        if spec.alters_scores or block.head_dim > LARGEST_DEPTH:
            operations = operations.without(ATTENTION)
        mask = self._build(layer_type, tokens, tokens, operations, read)
        # Within an example, relative positions equal distances along the row, so all rows share a bias.
        length = tf.shape(tokens.positions)[1]
        if spec.relative_buckets and mask.visibility:
            mask = replace(mask, position_bias=self.relative.by_distance())
        elif spec.relative_buckets:
            along = tf.range(length)[None]
            mask = replace(mask, bias=mask.bias + self.relative.between(along, along))
        if spec.block.distances:
            mask = replace(mask, distances=self.distances.within(length))
        return mask

    def for_cache(
        self, layer_type: LayerType, newest: Segments, cached: Segments, cache_position: tf.Tensor | None
    ) -> AttentionMask:
        """The mask for one generated token, which goes to `cache_position` among the recent ones."""
        mask = self._build(layer_type, newest, cached)
        if self.spec.relative_buckets:
            mask = replace(mask, bias=mask.bias + self.relative.between(newest.positions, cached.positions))
        return replace(mask, cache_position=cache_position)

    def _build(
        self,
        layer_type: LayerType,
        queries: Segments,
        keys: Segments,
        operations: Operations = PLAIN,
        read: tf.Tensor | None = None,
    ) -> AttentionMask:
        mask = operations.mask(Visibility(queries, keys, self.spec.causal, layer_type.max_distance), read)
        rotation = layer_type.rotary.at(queries.positions) if layer_type.rotary else None
        return replace(mask, rotation=rotation, cap=self.spec.block.score_cap)
