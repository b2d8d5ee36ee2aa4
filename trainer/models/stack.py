"""Embeddings and a stack of blocks: an encoder or a decoder."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.layers.attention.masks import AttentionMask, KeysValues, LayerCache, LayerType, Segments
from trainer.layers.block import Block, Context
from trainer.layers.block_graphs import BlockCall, BlockGraph
from trainer.layers.convolution import Convolution
from trainer.layers.dropout import NO_DROPOUT, DropoutRng
from trainer.layers.embedding import Embedding
from trainer.layers.linear import Linear
from trainer.layers.norm import Norm
from trainer.layers.operations import PLAIN, Operations, Residual
from trainer.layers.parameters import Module, Scope
from trainer.models.attention_inputs import MaskBuilder, cross_attention_mask
from trainer.models.batch import Batch
from trainer.models.gatherer import ParamGatherer
from trainer.models.spec import StackSpec
from trainer.tracing.functions import TraceCache, needs_gradient


@dataclass(frozen=True, kw_only=True)
class Tokens(Segments):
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
            long_rows=batch.has_long_rows,
        )

    def shifted(self, start_id: int) -> "Tokens":
        """Shifts each example right: it begins with `start_id` and loses its last token."""
        before = tf.pad(self.ids, [[0, 0], [1, 0]])[:, :-1]
        return replace(self, ids=tf.where(self.positions == 0, start_id, before))


@dataclass(frozen=True)
class Encoded:
    """An encoder's tokens, and its output for them."""

    tokens: Tokens
    hidden: tf.Tensor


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
        first = replace(block, entry_norm=spec.first_entry_norm)
        self.blocks = [
            Block(scope.at("blocks").at(index).training(index >= frozen_layers), block if index else first)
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

    def embed(self, tokens: Tokens, noise: DropoutRng, operations: Operations = PLAIN) -> tf.Tensor:
        spec = self.spec
        ids = tf.reshape(tokens.ids, [-1])
        hidden = self.token_embeddings(ids)
        if spec.padding_id is not None and needs_gradient(hidden):
            is_padding = ids[:, None] == spec.padding_id % spec.vocabulary  # It may count from the end.
            hidden = tf.where(is_padding, tf.stop_gradient(hidden), hidden)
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
        noise = noise.over(tokens.examples, tokens.positions)
        cross_mask = None if encoded is None else cross_attention_mask(tokens, encoded.tokens, operations)
        mask_for = functools.partial(self.masks.for_sequences, tokens=tokens, operations=operations)
        masks = self._masks_by_layer(mask_for)
        contexts = [Context(mask, operations, cross_mask=cross_mask) for mask in masks]
        if read is not None:
            last_mask = mask_for(self.spec.layer_type_of(len(masks) - 1), read=read)
            contexts[-1] = replace(contexts[-1], mask=last_mask, read=read)
        passes = self.passes
        recompute = recompute or self.gatherer.by_block
        # A recomputed block should save only one input, so the next block's norm is not fused into it.
        fuses_norms = self.spec.block.pre_norm and not recompute
        next_norms: list[Norm | None] = [block.attention_norm for block in passes[1:]]
        next_norms.append(self.final_norm if self.spec.final_norm else None)

        residual = Residual(self.embed(tokens, noise, operations))
        states = []
        run_block = self.gatherer.start_pass(passes, recompute)
        for index, (block, context, next_norm) in enumerate(zip(passes, contexts, next_norms, strict=True)):
            states.append(residual.stream)
            if fuses_norms and next_norm:
                context = replace(context, next_norm=next_norm.normalisation)
            call = BlockCall(self.graphs, block, _forward, noise.at(index), (residual, context, encoded))
            residual = run_block(call)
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

    def prefill(self, tokens: Tokens, operations: Operations) -> list[KeysValues]:
        """For generation: each layer's keys and values of the prompts."""
        mask_for = functools.partial(self.masks.for_sequences, tokens=tokens, operations=operations)
        contexts = [Context(mask, operations) for mask in self._masks_by_layer(mask_for)]
        return self._advance(self.embed(tokens, NO_DROPOUT, operations), contexts)[1]

    def decode(
        self,
        tokens: Tokens,
        mask_for: Callable[[LayerType], AttentionMask],
        past: list[KeysValues],
        recent: list[KeysValues],
        memories: list[KeysValues],
        cross_mask: AttentionMask | None,
    ) -> tuple[tf.Tensor, list[KeysValues]]:
        """For generation: runs one token of each row. Returns their output, and `recent` with them added."""
        contexts = [
            Context(
                mask,
                memory=memories[layer] if memories else None,
                cross_mask=cross_mask,
                cache=LayerCache(past[layer], recent[layer]),
            )
            for layer, mask in enumerate(self._masks_by_layer(mask_for))
        ]
        stream, recent = self._advance(self.embed(tokens, NO_DROPOUT), contexts)
        return self.finish(Residual(stream), NO_DROPOUT), recent

    def _advance(self, stream: tf.Tensor, contexts: list[Context]) -> tuple[tf.Tensor, list[KeysValues]]:
        found = []
        run_block = self.gatherer.start_pass(self.passes)
        for block, context in zip(self.passes, contexts, strict=True):
            call = BlockCall(self.graphs, block, _advance, NO_DROPOUT, (stream, context))
            stream, keys_values = run_block(call)
            found.append(keys_values)
        return stream, found


def _forward(
    block: Block, noise: DropoutRng, residual: Residual, context: Context, encoded: Encoded | None
) -> Residual:
    if encoded is not None:
        of_sources = noise.over(encoded.tokens.examples, encoded.tokens.positions)
        context = replace(context, memory=_project_memory(block, of_sources, encoded.hidden, encoded.tokens))
    residual, _ = block.run(residual, context, noise)
    return residual if block.spec.pre_norm else Residual(residual.stream)


def _project_memory(block: Block, noise: DropoutRng, encoded: tf.Tensor, sources: Tokens) -> KeysValues:
    return block.cross.project_memory(encoded, tf.shape(sources.ids)[0], noise)


def _advance(
    block: Block, noise: DropoutRng, stream: tf.Tensor, context: Context
) -> tuple[tf.Tensor, KeysValues]:
    residual, keys_values = block.run(Residual(stream), context, noise)
    return residual.stream, keys_values
