"""Embeddings and a stack of blocks: an encoder or a decoder."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.layers.basic import Dense, Norm, Table
from trainer.layers.block import Block, Context
from trainer.layers.convolution import Convolution
from trainer.layers.noise import Noise
from trainer.layers.operations import PLAIN, Operations, Residual
from trainer.layers.parameters import Part, Site
from trainer.layers.view import KeysValues, Places, Sight, View
from trainer.models.lender import Lender
from trainer.models.spec import StackSpec
from trainer.models.views import Views, view_across

Batch = Mapping[str, tf.Tensor]


@dataclass(frozen=True, kw_only=True)
class Tokens(Places):
    """Packed [rows, length] tokens."""

    ids: tf.Tensor
    types: tf.Tensor | None = None

    @classmethod
    def of(cls, batch: Batch, stream: str) -> "Tokens":
        return cls(
            ids=batch[f"{stream}/ids"],
            examples=batch[f"{stream}/examples"],
            positions=batch[f"{stream}/positions"],
            types=batch.get(f"{stream}/types"),
        )

    def shifted(self, start_id: int) -> "Tokens":
        """Each example begins with `start_id`, and loses its last token."""
        before = tf.pad(self.ids, [[0, 0], [1, 0]])[:, :-1]
        return replace(self, ids=tf.where(self.positions == 0, start_id, before))


@dataclass(frozen=True)
class Encoded:
    """An encoder's tokens, and its output for them."""

    tokens: Tokens
    hidden: tf.Tensor


class Stack(Part):
    def __init__(
        self, site: Site, spec: StackSpec, trainable_layers: int | None, words: Table | None = None
    ) -> None:
        super().__init__(site)
        self.spec = spec
        self.lender = Lender()
        block = spec.block
        width = spec.embedding_width
        frozen_layers = 0 if trainable_layers is None else spec.layers - trainable_layers
        below = site.training(trainable_layers is None)

        self.words = words or Table(below.at("words"), spec.vocabulary, width)
        if spec.learned_positions and spec.max_length:
            self.positions = Table(below.at("positions"), spec.max_length + spec.position_offset, width)
        if spec.token_types:
            self.types = Table(below.at("types"), spec.token_types, width)
        if spec.embedding_norm:
            self.embedding_norm = Norm(below.at("embedding_norm"), width, block.norm)
        if spec.embedding_projection:
            self.projection = Dense(below.at("projection"), width, block.width)
        self.views = Views(below, spec)
        first = replace(block, entry_norm=spec.first_entry_norm)
        self.blocks = [
            Block(site.at("blocks").at(index).training(index >= frozen_layers), block if index else first)
            for index in range(1 if spec.shared_layers else spec.layers)
        ]
        if spec.convolution:
            self.convolution = Convolution(
                site.at("convolution").training(frozen_layers <= 0), spec.convolution, block
            )
        if spec.final_norm:
            top = site.at("final_norm").training(trainable_layers != 0)
            self.final_norm = Norm(top, block.width, block.norm)

    @property
    def passes(self) -> list[Block]:
        return list(self.blocks) * (self.spec.layers // len(self.blocks))

    def embed(self, tokens: Tokens, noise: Noise, operations: Operations = PLAIN) -> tf.Tensor:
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
            hidden = operations.normalise(hidden, self.embedding_norm.normalisation)
        hidden = noise.at("embedding").drop(hidden, spec.embedding_dropout)
        return self.projection(hidden, noise=noise) if spec.embedding_projection else hidden

    def finish(self, residual: Residual, noise: Noise, operations: Operations = PLAIN) -> tf.Tensor:
        hidden = residual.stream
        if self.spec.final_norm:
            if self.spec.block.pre_norm and residual.normed is not None:
                hidden = residual.normed  # the last block has applied it
            else:
                hidden = operations.normalise(hidden, self.final_norm.normalisation)
        # The reshape makes a gather's sparse gradient dense, as kernels and recomputation need it.
        hidden = tf.reshape(hidden, [-1, self.spec.block.width])
        return noise.at("final").drop(hidden, self.spec.final_dropout)

    def states(
        self,
        tokens: Tokens,
        noise: Noise,
        operations: Operations = PLAIN,
        recompute: bool = False,
        encoded: Encoded | None = None,
        read: tf.Tensor | None = None,
    ) -> list[tf.Tensor]:
        """The [tokens, width] output of the embeddings and of each layer.

        With `read`, places among the rows x length, the last layer's output is of those tokens alone.
        """
        noise = noise.over(tokens.examples, tokens.positions)
        views = {
            sight: self.views.own(sight, tokens, operations) for sight in dict.fromkeys(self.spec.sights)
        }
        memory_view = None if encoded is None else view_across(tokens, encoded.tokens, operations)
        passes = self.passes
        next_norms: list[Norm | None] = [block.attention_norm for block in passes[1:]]
        next_norms.append(self.final_norm if self.spec.final_norm else None)

        residual = Residual(self.embed(tokens, noise, operations))
        states = []
        for index, block in enumerate(passes):
            states.append(residual.stream)
            sight = self.spec.sight_of(index)
            context = Context(views[sight], noise.at(index), operations, memory_view=memory_view)
            if read is not None and index == len(passes) - 1:
                context = replace(context, view=self.views.own(sight, tokens, operations, read), read=read)
            if recompute or self.lender.by_block:
                residual = Residual(self._recomputed(block, residual.stream, context, encoded))
            else:
                context = _with_memory(replace(context, next_norm=next_norms[index]), block, encoded)
                residual, _ = block.run(residual, context)
            if self.spec.convolution and index == 0:
                given = {"examples": tokens.examples, "noise": noise, "read": context.read}
                residual = Residual(self.convolution(states[0], residual.stream, **given))
        final_noise = noise if read is None else noise.taken(read)
        return [*states, self.finish(residual, final_noise, operations)]

    def _recomputed(
        self, block: Block, stream: tf.Tensor, context: Context, encoded: Encoded | None
    ) -> tf.Tensor:
        """Recomputation sends gradients to arguments only, so whatever needs one is passed in."""
        view = context.view
        inputs = {"stream": stream}
        if self.spec.relative_buckets:
            inputs["bias"] = view.bias
        if view.distances is not None:
            inputs["distances"] = view.distances.vectors
        if encoded is not None:
            inputs["encoded"] = encoded.hidden

        def run(*tensors: tf.Tensor) -> tf.Tensor:
            given = dict(zip(inputs, tensors, strict=True))
            distances = view.distances and replace(view.distances, vectors=given["distances"])
            own = replace(context, view=replace(view, bias=given.get("bias", view.bias), distances=distances))
            if encoded is not None:
                own = _with_memory(own, block, replace(encoded, hidden=given["encoded"]))
            return block.run(Residual(given["stream"]), own)[0].stream

        return self.lender.run_with_gradient(block.site.path, run, list(inputs.values()))

    def memories(self, encoded: tf.Tensor, rows: tf.Tensor) -> list[KeysValues]:
        """For generation: each layer's keys and values of an encoder's output."""
        found: list[KeysValues] = []
        for block in self.passes:
            remember = functools.partial(block.cross.remember, encoded, rows)
            found.append(self.lender.run(block.site.path, remember, after=found[-1][0] if found else encoded))
        return found

    def advance(
        self,
        tokens: Tokens,
        view_for: Callable[[Sight], View],
        caches: list[KeysValues] | None = None,
        memories: list[KeysValues] | None = None,
        memory_view: View | None = None,
    ) -> tuple[tf.Tensor, list[KeysValues]]:
        """For generation: the output for new tokens, and each layer's keys and values with them."""
        stream = self.embed(tokens, Noise())
        views = {sight: view_for(sight) for sight in dict.fromkeys(self.spec.sights)}
        seen = []
        for index, block in enumerate(self.passes):
            context = Context(
                views[self.spec.sight_of(index)],
                Noise(),
                memory=memories[index] if memories else None,
                memory_view=memory_view,
                cache=caches[index] if caches else None,
            )
            advance = functools.partial(_advanced, block, stream, context)
            stream, keys_values = self.lender.run(block.site.path, advance, after=stream)
            seen.append(keys_values)
        return self.finish(Residual(stream), Noise()), seen


def _advanced(block: Block, stream: tf.Tensor, context: Context) -> tuple[tf.Tensor, KeysValues]:
    residual, seen = block.run(Residual(stream), context)
    return residual.stream, seen


def _with_memory(context: Context, block: Block, encoded: Encoded | None) -> Context:
    if encoded is None:
        return context
    rows = tf.shape(encoded.tokens.ids)[0]
    noise = context.noise.over(encoded.tokens.examples, encoded.tokens.positions)
    return replace(context, memory=block.cross.remember(encoded.hidden, rows, noise))
