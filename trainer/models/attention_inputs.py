"""Builds the attention masks, RoPE angles and relative biases that all layers of a stack share."""

from dataclasses import replace

import tensorflow as tf

from trainer.layers.attention.disentangled import DistanceTable
from trainer.layers.attention.masks import Places, Sight, View, bias_for, visibility
from trainer.layers.attention.positions import RelativeBias
from trainer.layers.operations import PLAIN, Operations
from trainer.layers.parameters import Part, Site
from trainer.models.spec import StackSpec


def _masked(view: View, visible: tf.Tensor, asking: tf.Tensor, operations: Operations) -> View:
    """Switches to the kernel's form of mask, if any. The kernel returns zeros for queries not `needed`."""
    intervals = operations.intervals(visible & asking[:, :, None])
    return view if intervals is None else replace(view, bias=None, intervals=intervals)


def view_across(queries: Places, keys: Places, operations: Operations = PLAIN) -> View:
    """The mask for a decoder's attention to its encoder."""
    visible = visibility(queries, keys, causal=False)
    view = View(bias_for(visible), keys.positions, across=True)
    return _masked(view, visible, queries.examples >= 0, operations)


def _is_read(tokens: Places, read: tf.Tensor) -> tf.Tensor:
    reads = tf.math.unsorted_segment_sum(tf.ones_like(read), read, tf.size(tokens.examples))
    return tf.reshape(reads > 0, tf.shape(tokens.examples))


class Views(Part):
    """Builds self-attention masks. It owns the learnt relative position weights, if the model has any."""

    def __init__(self, site: Site, spec: StackSpec) -> None:
        super().__init__(site)
        self.spec = spec
        block = spec.block
        if spec.relative_buckets:
            sizes = (spec.relative_buckets, spec.relative_reach, block.heads, block.width)
            self.relative = RelativeBias(site.at("relative"), *sizes, spec.causal)
        if block.distances:
            self.distances = DistanceTable(site.at("distances"), block.distances, block)

    def own(
        self, sight: Sight, tokens: Places, operations: Operations = PLAIN, read: tf.Tensor | None = None
    ) -> View:
        """The mask for whole sequences. If `read` is given, only those tokens' outputs must be right."""
        spec = self.spec
        view, visible = self._view(sight, tokens, tokens)
        # Within an example, relative positions equal distances along the row, so all rows share a bias.
        length = tf.shape(tokens.positions)[1]
        if spec.relative_buckets:
            along = tf.range(length)[None]
            view = replace(view, bias=view.bias + self.relative.between(along, along))
        if spec.block.distances:
            view = replace(view, distances=self.distances.within(length))
        if spec.alters_scores:
            return view
        asking = tokens.examples >= 0
        if read is not None and operations.kernels:
            asking &= _is_read(tokens, read)
        return _masked(view, visible, asking, operations)

    def of_cache(self, sight: Sight, newest: Places, cached: Places, slot: tf.Tensor) -> View:
        """The mask for one generated token, which goes to `cache_position` in the KV cache."""
        view, _ = self._view(sight, newest, cached)
        if self.spec.relative_buckets:
            view = replace(view, bias=view.bias + self.relative.between(newest.positions, cached.positions))
        return replace(view, slot=slot)

    def _view(self, sight: Sight, queries: Places, keys: Places) -> tuple[View, tf.Tensor]:
        visible = visibility(queries, keys, self.spec.causal, sight.reach)
        rotation = sight.rotary.at(queries.positions) if sight.rotary else None
        return View(bias_for(visible), keys.positions, rotation, cap=self.spec.block.score_cap), visible
