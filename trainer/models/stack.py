"""Embeddings and a stack of blocks: an encoder or a decoder."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from trainer.layers.attention.masks import AttentionMask, KeysValues, LayerCache, LayerType, Segments
from trainer.layers.block import Block, BlockOutput, Context
from trainer.layers.block_graphs import BlockCall, BlockGraph
from trainer.layers.convolution import Convolution
from trainer.layers.dropout import NO_DROPOUT, DropoutRng
from trainer.layers.embedding import Embedding, take_rows
from trainer.layers.linear import Linear
from trainer.layers.norm import Norm
from trainer.layers.operations import PLAIN, Operations, Residual
from trainer.layers.parameters import Module, Scope
from trainer.layers.per_layer_embeddings import PerLayerEmbeddings
from trainer.models.attention_inputs import MaskBuilder, cross_attention_mask
from trainer.models.batch import Batch
from trainer.models.gatherer import ParamGatherer
from trainer.models.routing import routing_records
from trainer.models.shared_prefixes import SharedPrefixes
from trainer.models.spec import StackSpec
from trainer.tracing.functions import TraceCache, needs_gradient


@dataclass(frozen=True, kw_only=True)
class Tokens(Segments):
    """Packed [rows, length] tokens."""

    ids: tf.Tensor
    types: tf.Tensor | None = None

    @classmethod
    def of(cls, batch: Batch, stream: str) -> "Tokens":
        batch = Batch(batch)  # A task that changes a field may pass a plain dict.
        return cls(
            ids=batch[f"{stream}/ids"],
            examples=batch[f"{stream}/examples"],
            positions=batch[f"{stream}/positions"],
            types=batch.get(f"{stream}/types"),
            long_rows=batch.has_long_rows,
        )

    def shifted(self, start_id: int) -> "Tokens":
        """Shifts each example right: it begins with `start_id` and loses its last token."""
        before = tf.pad(self.ids, [[0, 0], [1, 0]])[:, :-1]
        return replace(self, ids=tf.where(self.positions == 0, start_id, before))

    def positions_without(self, token_id: int) -> tf.Tensor:
        """Positions that do not count this token, whose own position is -1."""
        is_skipped = self.ids == token_id
        before = tf.cumsum(tf.cast(is_skipped, tf.int32), 1, exclusive=True)
        starts = tf.maximum(tf.range(tf.shape(self.ids)[1]) - self.positions, 0)
        in_example = before - tf.gather(before, starts, batch_dims=1)
        return tf.where(is_skipped, -1, self.positions - in_example)


@dataclass(frozen=True)
class Encoded:
    """An encoder's tokens, and its output for them."""

    tokens: Tokens
    hidden: tf.Tensor


def _embed(table: Embedding, ids: tf.Tensor, padding_id: int | None) -> tf.Tensor:
    """Like torch's `padding_idx`, `padding_id` names a row that gets no gradient."""
    ids = tf.reshape(ids, [-1])
    vectors = table(ids)
    if padding_id is None or not needs_gradient(vectors):
        return vectors
    return tf.where(ids[:, None] == padding_id, tf.stop_gradient(vectors), vectors)


class Stack(Module):
    def __init__(
        self,
        scope: Scope,
        spec: StackSpec,
        trainable_layers: int | None,
        token_embeddings: Embedding | None = None,
    ) -> None:
        super().__init__(scope)
        self.spec = spec
        self.gatherer = ParamGatherer()
        self.graphs: TraceCache[BlockGraph] = TraceCache()
        block = spec.block
        size = spec.embedding_size
        frozen_layers = 0 if trainable_layers is None else spec.layers - trainable_layers
        below = scope.training(trainable_layers is None)

        self.token_embeddings = token_embeddings or Embedding(below.at("words"), spec.vocabulary, size)
        if spec.learned_positions and spec.max_length:
            self.positions = Embedding(below.at("positions"), spec.max_length + spec.position_offset, size)
        if spec.token_types:
            self.types = Embedding(below.at("types"), spec.token_types, size)
        if spec.embedding_norm:
            self.embedding_norm = Norm(below.at("embedding_norm"), size, block.norm)
        if spec.embedding_projection:
            self.projection = Linear(below.at("projection"), size, block.hidden_size)
        self.masks = MaskBuilder(below, spec)
        if spec.per_layer_embeddings:
            sizes = (spec.vocabulary, spec.per_layer_embeddings)
            self.per_layer = PerLayerEmbeddings(below.at("per_layer"), *sizes, block)
        first = replace(spec.block_of(0), entry_norm=spec.first_entry_norm)
        self.blocks = [
            Block(
                scope.at("blocks").at(index).training(index >= frozen_layers),
                spec.block_of(index) if index else first,
            )
            for index in range(1 if spec.shared_layers else spec.layers)
        ]
        if spec.convolution:
            self.convolution = Convolution(
                scope.at("convolution").training(frozen_layers <= 0), spec.convolution, block
            )
        if spec.final_norm:
            top = scope.at("final_norm").training(trainable_layers != 0)
            self.final_norm = Norm(top, block.hidden_size, block.norm)

    @property
    def passes(self) -> list[Block]:
        """The block that each layer runs. ALBERT's layers all run the same one."""
        return list(self.blocks) * (self.spec.layers // len(self.blocks))

    def _look_up(self, table: Embedding, tokens: Tokens) -> tf.Tensor:
        padding_id = self.spec.padding_id
        if padding_id is not None:
            padding_id %= self.spec.vocabulary  # It may count from the end.
        return _embed(table, tokens.ids, padding_id)

    def _embed_positions(self, tokens: Tokens) -> tf.Tensor:
        offset = self.spec.position_offset
        if not self.spec.positions_skip_padding:
            return _embed(self.positions, tokens.positions + offset, None)
        padding_id = offset - 1
        return _embed(self.positions, tokens.positions_without(padding_id) + offset, padding_id)

    def _with_layer_inputs(
        self, contexts: list[Context], tokens: Tokens, embedded: tf.Tensor, noise: DropoutRng
    ) -> list[Context]:
        if not self.spec.per_layer_embeddings:
            return contexts
        inputs = self.per_layer.combine(self._look_up(self.per_layer.table, tokens), embedded, noise)
        return [replace(context, layer_input=each) for context, each in zip(contexts, inputs, strict=False)]

    def embed(self, tokens: Tokens, noise: DropoutRng, operations: Operations = PLAIN) -> tf.Tensor:
        spec = self.spec
        hidden = self._look_up(self.token_embeddings, tokens)
        if spec.embedding_scale != 1:
            hidden *= spec.embedding_scale
        if spec.learned_positions:
            hidden += self._embed_positions(tokens)
        if spec.token_types:
            types = tf.zeros_like(tokens.ids) if tokens.types is None else tokens.types
            hidden += self.types(tf.reshape(types, [-1]))
        if spec.embedding_norm:
            hidden = operations.normalise(hidden, self.embedding_norm.normalisation)
        hidden = noise.at("embedding").drop(hidden, spec.embedding_dropout)
        return self.projection(hidden, noise=noise) if spec.embedding_projection else hidden

    def finish(self, residual: Residual, noise: DropoutRng, operations: Operations = PLAIN) -> tf.Tensor:
        hidden = residual.stream
        if self.spec.final_norm:
            if self.spec.block.pre_norm and residual.normed is not None:
                hidden = residual.normed  # the last block has applied it
            else:
                hidden = operations.normalise(hidden, self.final_norm.normalisation)
        # The reshape makes a gather's sparse gradient dense, which kernels and recomputation need.
        hidden = tf.reshape(hidden, [-1, self.spec.block.hidden_size])
        return noise.at("final").drop(hidden, self.spec.final_dropout)

    def states(
        self,
        tokens: Tokens,
        noise: DropoutRng,
        operations: Operations = PLAIN,
        recompute: bool = False,
        encoded: Encoded | None = None,
        read: tf.Tensor | None = None,
    ) -> list[tf.Tensor]:
        """Returns the [tokens, hidden_size] hidden states after the embeddings and after each layer.

        `read` holds flat indices into rows x length. If given, the last layer outputs only those tokens.
        """
        routing = routing_records(self)
        if routing is not None and read is not None:  # The last layer's router must see every token.
            *states, last = self.states(tokens, noise, operations, recompute, encoded)
            return [*states, take_rows(last, read)]
        noise = noise.over(tokens.examples, tokens.positions)
        cross_mask = None if encoded is None else cross_attention_mask(tokens, encoded.tokens, operations)
        mask_for = functools.partial(self.masks.for_sequences, tokens=tokens, operations=operations)
        masks = self._masks_by_layer(mask_for)
        is_real = None if routing is None else tf.cast(tf.reshape(tokens.examples, [-1]) >= 0, tf.float32)
        contexts = [Context(mask, operations, cross_mask=cross_mask, is_real=is_real) for mask in masks]
        if read is not None:
            last_mask = mask_for(self.spec.layer_type_of(len(masks) - 1), read=read)
            contexts[-1] = replace(contexts[-1], mask=last_mask, read=read)
        passes = self.passes
        recompute = recompute or self.gatherer.by_block
        # A recomputed block should save only one input, so the next block's norm is not fused into it.
        fuses_norms = self.spec.block.pre_norm and not recompute and not self.spec.block.scales_output
        next_norms: list[Norm | None] = [block.attention_norm for block in passes[1:]]
        next_norms.append(self.final_norm if self.spec.final_norm else None)

        residual = Residual(self.embed(tokens, noise, operations))
        contexts = self._with_layer_inputs(contexts, tokens, residual.stream, noise)
        sources = list(map(self.spec.source_of, range(self.spec.layers)))
        kept: dict[int, KeysValues | None] = {}
        states = []
        run_block = self.gatherer.start_pass(passes, recompute)
        for index, (block, context, next_norm) in enumerate(zip(passes, contexts, next_norms, strict=True)):
            states.append(residual.stream)
            if fuses_norms and next_norm:
                context = replace(context, next_norm=next_norm.normalisation)
            inputs = (residual, replace(context, reused=kept.get(sources[index])), encoded)
            method = _forward_keeping_keys_values if index in sources[index + 1 :] else _forward
            output = run_block(BlockCall(self.graphs, block, method, noise.at(index), inputs))
            residual = output.residual
            kept[index] = output.keys_values
            if routing is not None and output.routing is not None:
                routing.append(output.routing)
            if self.spec.convolution and index == 0:
                given = {"segment_ids": tokens.examples, "noise": noise, "read": context.read}
                residual = Residual(self.convolution(states[0], residual.stream, **given))
        final_noise = noise if read is None else noise.taken(read)
        return [*states, self.finish(residual, final_noise, operations)]

    def _masks_by_layer(self, mask_for: Callable[[LayerType], AttentionMask]) -> list[AttentionMask]:
        masks = {layer_type: mask_for(layer_type) for layer_type in dict.fromkeys(self.spec.layer_types)}
        return [masks[self.spec.layer_type_of(layer)] for layer in range(self.spec.layers)]

    def memories(self, encoded: tf.Tensor, sources: Tokens) -> list[KeysValues]:
        """For generation: projects the encoder's output to each layer's cross-attention keys and values."""
        found: list[KeysValues] = []
        run_block = self.gatherer.start_pass(self.passes)
        for block in self.passes:
            call = BlockCall(self.graphs, block, _project_memory, NO_DROPOUT, (encoded, sources))
            found.append(run_block(call))
        return found

    def prefill(self, tokens: Tokens, operations: Operations, filled: tf.Tensor) -> list[KeysValues]:
        """For generation: the prompts' keys and values, or a recurrent state after `filled` of their tokens.

        This and `decode` have an entry for each of the spec's `cached_layers`.
        """
        mask_for = functools.partial(self.masks.for_sequences, tokens=tokens, operations=operations)
        masks = self._masks_by_layer(mask_for)[: self.spec.cached_layers[-1] + 1]
        contexts = [Context(replace(mask, filled=filled), operations) for mask in masks]
        if tokens.ids.shape.is_fully_defined():  # XLA needs static shapes, and the shared part varies.
            return self._advance(tokens, contexts)[1]
        shared = SharedPrefixes.of(tokens.ids, filled)
        contexts = [replace(context, read=shared.distinct) for context in contexts]
        return self._advance(tokens, contexts, shared.copies)[1]

    def decode(
        self,
        tokens: Tokens,
        masks: list[AttentionMask],
        past: list[KeysValues],
        recent: list[KeysValues],
        memories: list[KeysValues],
        cross_mask: AttentionMask | None,
    ) -> tuple[tf.Tensor, list[KeysValues]]:
        """For generation: runs one token of each row. Returns their output, and `recent` with them added."""
        cached = self.spec.cached_layers
        entries = (cached.index(self.spec.source_of(layer)) for layer in range(self.spec.layers))
        contexts = [
            Context(
                masks[entry],
                memory=memories[entry] if memories else None,
                cross_mask=cross_mask,
                cache=LayerCache(past[entry], recent[entry]),
            )
            for entry in entries
        ]
        stream, recent = self._advance(tokens, contexts)
        return self.finish(Residual(stream), NO_DROPOUT), recent

    def _advance(
        self, tokens: Tokens, contexts: list[Context], copies: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, list[KeysValues]]:
        """Runs as many layers as there are contexts. `copies` spreads each one's output over all tokens."""
        stream = self.embed(tokens, NO_DROPOUT, contexts[0].operations)
        contexts = self._with_layer_inputs(contexts, tokens, stream, NO_DROPOUT)
        passes = self.passes[: len(contexts)]
        found: dict[int, KeysValues] = {}
        run_block = self.gatherer.start_pass(passes)
        for layer, (block, context) in enumerate(zip(passes, contexts, strict=True)):
            inputs = (stream, replace(context, reused=found.get(self.spec.source_of(layer))))
            stream, found[layer] = run_block(BlockCall(self.graphs, block, _advance, NO_DROPOUT, inputs))
            if copies is not None:
                stream = take_rows(stream, copies)
        return stream, [found[layer] for layer in self.spec.cached_layers]


def _forward_keeping_keys_values(
    block: Block, noise: DropoutRng, residual: Residual, context: Context, encoded: Encoded | None
) -> BlockOutput:
    if encoded is not None:
        of_sources = noise.over(encoded.tokens.examples, encoded.tokens.positions)
        context = replace(context, memory=_project_memory(block, of_sources, encoded.hidden, encoded.tokens))
    output = block.run(residual, context, noise)
    return output if block.spec.pre_norm else replace(output, residual=Residual(output.residual.stream))


def _forward(block: Block, noise: DropoutRng, *inputs: Any) -> BlockOutput:
    return replace(_forward_keeping_keys_values(block, noise, *inputs), keys_values=None)


def _project_memory(block: Block, noise: DropoutRng, encoded: tf.Tensor, sources: Tokens) -> KeysValues:
    return block.cross.project_memory(encoded, tf.shape(sources.ids)[0], noise)


def _advance(
    block: Block, noise: DropoutRng, stream: tf.Tensor, context: Context
) -> tuple[tf.Tensor, KeysValues | None]:
    output = block.run(Residual(stream), context, noise)
    return output.residual.stream, output.keys_values
