"""Embeddings and a stack of blocks: an encoder or a decoder."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.kernels.attention import Intervals
from trainer.layers.basic import Dense, Norm, Table
from trainer.layers.block import Block, Context
from trainer.layers.noise import Noise
from trainer.layers.operations import PLAIN, Operations, Residual
from trainer.layers.parameters import Part, Site
from trainer.layers.positions import RelativeBias, rotation
from trainer.layers.view import KeysValues, Places, View, bias_for, visibility
from trainer.models.lender import Lender
from trainer.models.spec import StackSpec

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


@dataclass(frozen=True)
class Encoded:
    """An encoder's tokens, and its output for them."""

    tokens: Tokens
    hidden: tf.Tensor


def _intervals(visible: tf.Tensor, asking: tf.Tensor, operations: Operations) -> Intervals | None:
    """The kernel skips the queries that are not `asking`, a [rows, length] mask, and gives them zeros."""
    return operations.intervals(visible & asking[:, :, None])


def view_across(queries: Places, keys: Places, operations: Operations = PLAIN) -> View:
    """For a decoder's attention to its encoder."""
    visible = visibility(queries, keys, causal=False)
    intervals = _intervals(visible, queries.examples >= 0, operations)
    return View(bias_for(visible), keys.positions, intervals=intervals, across=True)


def _is_read(tokens: Tokens, read: tf.Tensor) -> tf.Tensor:
    reads = tf.math.unsorted_segment_sum(tf.ones_like(read), read, tf.size(tokens.ids))
    return tf.reshape(reads > 0, tf.shape(tokens.ids))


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
        return self.projection(hidden) if spec.embedding_projection else hidden

    def visibility(self, queries: Places, keys: Places) -> tf.Tensor:
        """In this stack's self-attention."""
        return visibility(queries, keys, self.spec.causal)

    def view(self, visible: tf.Tensor, query_positions: tf.Tensor, key_positions: tf.Tensor) -> View:
        bias = bias_for(visible)
        frequencies = self.spec.rotary_frequencies
        if self.spec.relative_buckets:
            # Within an example, distance is distance along the row, so one row serves for all.
            along = tf.range(tf.shape(key_positions)[1])[None]
            square = query_positions is key_positions
            bias += self.relative.between(*((along, along) if square else (query_positions, key_positions)))
        return View(bias, key_positions, rotation(query_positions, frequencies) if frequencies else None)

    def own_view(self, tokens: Tokens, operations: Operations = PLAIN, read: tf.Tensor | None = None) -> View:
        """For self-attention. With `read`, only those tokens' results need be right."""
        visible = self.visibility(tokens, tokens)
        view = self.view(visible, tokens.positions, tokens.positions)
        if self.spec.relative_buckets:  # the kernel has no learnt bias
            return view
        asking = tokens.examples >= 0
        if read is not None and operations.kernels:
            asking &= _is_read(tokens, read)
        return replace(view, intervals=_intervals(visible, asking, operations))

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
        shared = Context(self.own_view(tokens, operations), noise, operations)
        if encoded is not None:
            shared = replace(shared, memory_view=view_across(tokens, encoded.tokens, operations))
        passes = self.passes
        next_norms: list[Norm | None] = [block.attention_norm for block in passes[1:]]
        next_norms.append(self.final_norm if self.spec.final_norm else None)

        residual = Residual(self.embed(tokens, noise, operations))
        states = []
        for index, block in enumerate(passes):
            states.append(residual.stream)
            context = replace(shared, noise=noise.at(index))
            if read is not None and index == len(passes) - 1:
                context = replace(context, view=self.own_view(tokens, operations, read), read=read)
            if recompute or self.lender.by_block:
                residual = Residual(self._recomputed(block, residual.stream, context, encoded))
            else:
                context = _with_memory(replace(context, next_norm=next_norms[index]), block, encoded)
                residual, _ = block.run(residual, context)
        final_noise = noise if read is None else noise.taken(read)
        return [*states, self.finish(residual, final_noise, operations)]

    def _recomputed(
        self, block: Block, stream: tf.Tensor, context: Context, encoded: Encoded | None
    ) -> tf.Tensor:
        """Recomputation sends gradients to arguments only, so whatever needs one is passed in."""
        inputs = {"stream": stream}
        if self.spec.relative_buckets:
            inputs["bias"] = context.view.bias
        if encoded is not None:
            inputs["encoded"] = encoded.hidden

        def run(*tensors: tf.Tensor) -> tf.Tensor:
            given = dict(zip(inputs, tensors, strict=True))
            own = replace(context, view=replace(context.view, bias=given.get("bias", context.view.bias)))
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
        view: View,
        caches: list[KeysValues] | None = None,
        memories: list[KeysValues] | None = None,
        memory_view: View | None = None,
    ) -> tuple[tf.Tensor, list[KeysValues]]:
        """For generation: the output for new tokens, and each layer's keys and values with them."""
        stream = self.embed(tokens, Noise())
        seen = []
        for index, block in enumerate(self.passes):
            context = Context(
                view,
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
    return replace(context, memory=block.cross.remember(encoded.hidden, rows))
