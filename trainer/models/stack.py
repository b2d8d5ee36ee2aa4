"""Embeddings and a stack of blocks: an encoder or a decoder."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.layers.attention import HIDDEN, KeysValues, View
from trainer.layers.basic import Dense, Norm, Table
from trainer.layers.block import Block
from trainer.layers.fused_attention import Fusion
from trainer.layers.noise import Noise
from trainer.layers.parameters import Part, Site
from trainer.layers.positions import RelativeBias, rotation
from trainer.layers.recomputation import recomputed
from trainer.models.spec import StackSpec

Batch = Mapping[str, tf.Tensor]


@dataclass(frozen=True)
class Tokens:
    """Packed [rows, length] tokens. `examples` says whose each one is; padding is example -1."""

    ids: tf.Tensor
    positions: tf.Tensor
    examples: tf.Tensor
    types: tf.Tensor | None = None

    @classmethod
    def of(cls, batch: Batch, stream: str) -> "Tokens":
        names = ("ids", "positions", "examples", "types")
        return cls(*(batch.get(f"{stream}/{name}") for name in names))


def mask(visible: tf.Tensor) -> tf.Tensor:
    """The attention bias for a [rows, queries, keys] array of what is visible."""
    return tf.where(visible, 0.0, HIDDEN)[:, None]


def same_example(queries: Tokens, keys: Tokens) -> tf.Tensor:
    return queries.examples[:, :, None] == keys.examples[:, None, :]


class Stack(Part):
    def __init__(
        self, site: Site, spec: StackSpec, trainable_layers: int | None, words: Table | None = None
    ) -> None:
        super().__init__(site)
        self.spec, block, width = spec, spec.block, spec.embedding_width
        self.fusion: Fusion | None = None  # for training, once the kernels have passed their check
        frozen_layers = 0 if trainable_layers is None else spec.layers - trainable_layers
        below = site.training(trainable_layers is None)

        self.words = words or Table(below.at("words"), spec.vocabulary, width)
        if spec.learned_positions and spec.max_length:
            self.positions = Table(below.at("positions"), spec.max_length + spec.position_offset, width)
        if spec.token_types:
            self.types = Table(below.at("types"), spec.token_types, width)
        if spec.embedding_norm:
            self.embedding_norm = Norm(below.at("embedding_norm"), width, block.norm_epsilon)
        if spec.embedding_projection:
            self.projection = Dense(below.at("projection"), width, block.width)
        if spec.relative_buckets:
            sizes = (spec.relative_buckets, spec.relative_reach, block.heads, block.width)
            self.relative = RelativeBias(below.at("relative"), *sizes, spec.causal)
        self.blocks = [
            Block(site.at("blocks").at(index).training(index >= frozen_layers), block)
            for index in range(1 if spec.shared_layers else spec.layers)
        ]
        if spec.final_norm:
            top = site.at("final_norm").training(trainable_layers != 0)
            self.final_norm = Norm(top, block.width, block.norm_epsilon, block.centred_norm)

    @property
    def passes(self) -> list[Block]:
        return list(self.blocks) * (self.spec.layers // len(self.blocks))

    def embed(self, tokens: Tokens, noise: Noise) -> tf.Tensor:
        spec = self.spec
        hidden = self.words(tf.reshape(tokens.ids, [-1]))
        if spec.embedding_scale != 1:
            hidden *= spec.embedding_scale
        if spec.learned_positions:
            hidden += self.positions(tf.reshape(tokens.positions, [-1]) + spec.position_offset)
        if spec.token_types:
            types = tf.zeros_like(tokens.ids) if tokens.types is None else tokens.types
            hidden += self.types(tf.reshape(types, [-1]))
        if spec.embedding_norm:
            hidden = self.embedding_norm(hidden)
        hidden = noise.at("embedding").drop(hidden, spec.embedding_dropout)
        return self.projection(hidden) if spec.embedding_projection else hidden

    def view(self, visible: tf.Tensor, query_positions: tf.Tensor, key_positions: tf.Tensor) -> View:
        bias, frequencies = mask(visible), self.spec.rotary_frequencies
        if self.spec.relative_buckets:
            # Within an example, distance is distance along the row, so one row serves for all.
            along = tf.range(tf.shape(key_positions)[1])[None]
            square = query_positions is key_positions
            bias += self.relative.between(*((along, along) if square else (query_positions, key_positions)))
        return View(bias, key_positions, rotation(query_positions, frequencies) if frequencies else None)

    def own_view(self, tokens: Tokens) -> View:
        visible = same_example(tokens, tokens)
        if self.spec.causal:
            visible &= tokens.positions[:, :, None] >= tokens.positions[:, None, :]
        return self.view(visible, tokens.positions, tokens.positions)

    def finish(self, hidden: tf.Tensor, noise: Noise) -> tf.Tensor:
        hidden = self.final_norm(hidden) if self.spec.final_norm else hidden
        return noise.at("final").drop(hidden, self.spec.final_dropout)

    def states(
        self,
        tokens: Tokens,
        noise: Noise,
        recompute: bool = False,
        source: tuple[Tokens, tf.Tensor] | None = None,
    ) -> list[tf.Tensor]:
        """The [tokens, width] output of the embeddings and of each layer. `source` is an encoder's."""
        noise = noise.over(tokens.examples, tokens.positions)
        view, rows = self.own_view(tokens), tf.shape(tokens.ids)[0]
        memory_view = source and View(mask(same_example(tokens, source[0])), source[0].positions)
        if self.fusion and noise.training:
            kernel = functools.partial(self.fusion.kernel, tokens.examples)
            view = replace(view, fused=kernel(tokens.examples, self.spec.causal))
            if source and memory_view:
                memory_view = replace(memory_view, fused=kernel(source[0].examples, False))
        # Recomputation sends gradients to arguments only, so whatever needs one is passed in.
        shared = {"bias": view.bias} if self.spec.relative_buckets else {}
        shared |= {"memory": source[1]} if source else {}

        states = [self.embed(tokens, noise)]
        for index, block in enumerate(self.passes):

            def run(
                hidden: tf.Tensor, *others: tf.Tensor, block: Block = block, index: int = index
            ) -> tf.Tensor:
                given = dict(zip(shared, others, strict=True))
                return block(
                    hidden,
                    view=replace(view, bias=given.get("bias", view.bias)),
                    noise=noise.at(index),
                    memory=block.cross.remember(given["memory"], rows) if source else None,
                    memory_view=memory_view,
                )[0]

            states.append((recomputed(run) if recompute else run)(states[-1], *shared.values()))
        # The reshape makes a gather's sparse gradient dense, as recomputation needs it.
        return [*states[:-1], self.finish(tf.reshape(states[-1], [-1, self.spec.block.width]), noise)]

    def advance(
        self,
        tokens: Tokens,
        view: View,
        caches: list[KeysValues] | None = None,
        memories: list[KeysValues] | None = None,
        memory_view: View | None = None,
    ) -> tuple[tf.Tensor, list[KeysValues]]:
        """For generation: the output for new tokens, and each layer's keys and values with them."""
        hidden, seen = self.embed(tokens, Noise()), []
        for index, block in enumerate(self.passes):
            hidden, keys_values = block(
                hidden,
                view=view,
                noise=Noise(),
                memory=memories[index] if memories else None,
                memory_view=memory_view,
                cache=caches[index] if caches else None,
            )
            seen.append(keys_values)
        return self.finish(hidden, Noise()), seen
