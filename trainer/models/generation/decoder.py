"""Runs a model for generation: prefill, and then a few tokens at a time over its KV cache.

The cache is only read while those few tokens are generated. Their keys and values go to a small buffer, which
is then appended to the cache. So no token copies the cache, even where each block is a program of its own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from trainer.layers.attention.masks import AttentionMask, KeysValues, LayerType, Segments
from trainer.layers.dropout import NO_DROPOUT
from trainer.models.attention_inputs import cross_attention_mask
from trainer.models.generation import kv_cache
from trainer.models.generation.kv_cache import Size
from trainer.models.generation.logits import GenerationConfig
from trainer.models.stack import Tokens
from trainer.models.transformer import Transformer
from trainer.tracing.functions import map_tensors

State = TypeVar("State")

CHUNK_TOKENS = 8  # A GPU waits for the host only once for this many tokens.
_CAPACITY_STEP = 32  # where shapes may vary, the cache grows by this many tokens
_FIRST_NEW_TOKENS = 64  # where they may not, attention first covers the prompt and this many tokens
_GROWTH = 4


class Caches(NamedTuple):
    """For each layer that has any, the keys and values of the sequences that are being generated.

    A recurrent layer's pair holds its state instead, which each token replaces.
    """

    own: list[KeysValues]
    memories: list[KeysValues]  # the encoder's, if there is one


class Chunk(NamedTuple):
    """What stays the same while a chunk's tokens are generated."""

    caches: Caches
    filled: tf.Tensor  # how many of each sequence's tokens are cached
    positions: dict[LayerType, tf.Tensor]  # of the cached tokens, and then of the chunk's
    prompt_rows: tf.Tensor


def _segments_of(is_real: tf.Tensor, positions: tf.Tensor) -> Segments:
    return Segments(tf.where(is_real, 0, -1), positions)


def _round_up(size: Size, step: int) -> Size:
    return (size + step - 1) // step * step


def _is_recurrent(layer_type: LayerType) -> bool:
    return bool(layer_type.block and layer_type.block.delta_net)


def take(tensors: State, rows: tf.Tensor) -> State:
    return map_tensors(lambda each: tf.gather(each, rows), tensors)


class Decoder:
    """Continues right-padded, unpacked prompts.

    `history` holds what the decoder has read for each, left-padded with -1. Its last token is not cached, but
    is fed first. If the prompts' shape is known, all shapes are static, as XLA needs.
    """

    def __init__(self, model: Transformer, prompts: Tokens, search: GenerationConfig) -> None:
        self.model = model
        self.prompts = prompts
        self.stack = model.decoder or model.body
        self.any_replica = self.stack.gatherer.any_replica
        self.is_static = prompts.ids.shape.is_fully_defined()
        spec = self.stack.spec
        self.layer_types = [spec.layer_type_of(layer) for layer in spec.cached_layers]
        self._distinct_types = list(dict.fromkeys(self.layer_types))
        self.prompt_lengths = tf.reduce_sum(tf.cast(prompts.examples >= 0, tf.int32), 1)
        if model.decoder is None:
            width = tf.shape(prompts.ids)[1]
            self.lengths = tf.maximum(self.prompt_lengths, 1)
            positions = tf.range(width)[None] - (width - self.lengths)[:, None]
            ids = tf.gather(prompts.ids, tf.maximum(positions, 0), batch_dims=1)
            self.history = tf.where(positions >= 0, ids, -1)
        else:
            self.lengths = tf.ones_like(self.prompt_lengths)
            self.history = search.start_id * self.lengths[:, None]
        self.room = tf.minimum(search.max_new_tokens, (spec.max_length or 2**30) - self.lengths + 1)
        self.chunk_tokens = min(CHUNK_TOKENS, search.max_new_tokens) if self.is_static else CHUNK_TOKENS
        self.spans: list[Any] = self._plan_spans(search.max_new_tokens) if self.is_static else [None]

    def _plan_spans(self, max_new_tokens: int) -> list[int]:
        """How many cached tokens attention covers. Each span is compiled separately, so there are few."""
        width = self.history.shape[1]
        longest = min(width + max_new_tokens, self.stack.spec.max_length or 2**30)
        spans = []
        span = _round_up(width + _FIRST_NEW_TOKENS, CHUNK_TOKENS)
        while 2 * span < longest:
            spans.append(span)
            span *= _GROWTH
        return [*spans, _round_up(longest, CHUNK_TOKENS)]

    def _capacity(self, layer_type: LayerType, filled: tf.Tensor) -> Size:
        """Room for these sequences and a chunk more. A sliding-window layer keeps only its window."""
        window = max(layer_type.max_distance or 2**30, self.chunk_tokens)
        if self.is_static:
            return min(window, self.spans[-1] + self.chunk_tokens)
        return tf.minimum(window, _round_up(tf.reduce_max(filled) + self.chunk_tokens, _CAPACITY_STEP))

    def _map_layer_types(
        self, function: Callable[..., list[tf.Tensor]], *by_layer: list[KeysValues]
    ) -> list[KeysValues]:
        """Calls `function(layer_type, *tensors)` once for all layers of a type, which shortens tracing.

        A recurrent layer's result is its entry in the last of `by_layer`.
        """
        results: dict[int, KeysValues] = {}
        for layer_type in self._distinct_types:
            layers = [layer for layer, each in enumerate(self.layer_types) if each == layer_type]
            tensors = [[tensor for layer in layers for tensor in each[layer]] for each in by_layer]
            found = tensors[-1] if _is_recurrent(layer_type) else function(layer_type, *tensors)
            results |= zip(layers, zip(found[::2], found[1::2], strict=True), strict=True)
        return [results[layer] for layer in sorted(results)]

    def resize(self, caches: Caches, filled: tf.Tensor) -> Caches:
        """Fits the caches to sequences of these lengths, if shapes may vary."""

        def fit(layer_type: LayerType, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
            return kv_cache.resize(tensors, self._capacity(layer_type, filled))

        return caches if self.is_static else caches._replace(own=self._map_layer_types(fit, caches.own))

    def _zeros(self, layer_type: LayerType, rows: Size, length: Size) -> KeysValues:
        block = layer_type.block or self.stack.spec.block
        # TensorFlow would fold tf.zeros into the program, as a constant of the cache's size.
        zero = tf.cast(tf.minimum(self.lengths[0], 0), tf.float32)
        if net := block.delta_net:
            latest = tf.fill([rows, 1, net.filter_size - 1, net.channels], zero)
            return latest, tf.fill([rows, net.value_heads, net.key_dim, net.value_dim], zero)
        zeros = tf.fill(
            [rows, block.num_kv_heads, length, block.head_dim], tf.cast(zero, self.model.scope.dtype)
        )
        return zeros, zeros

    def _for_each_layer(self, function: Callable[[LayerType], Any]) -> list[Any]:
        by_type = {each: function(each) for each in self._distinct_types}
        return [by_type[each] for each in self.layer_types]

    def empty_caches(self, rows: Size, filled: tf.Tensor) -> Caches:
        """Caches with room for sequences of these lengths."""
        own = self._for_each_layer(lambda each: self._zeros(each, rows, self._capacity(each, filled)))
        if not self.model.decoder:
            return Caches(own, [])
        width = tf.shape(self.prompts.ids)[1]
        return Caches(own, self._for_each_layer(lambda each: self._zeros(each, rows, width)))

    def prefill(self, prompt_rows: tf.Tensor, filled: tf.Tensor) -> Caches:
        """The caches of these prompts, with room for sequences of the lengths in `filled`."""
        model = self.model
        prompts = take(self.prompts, prompt_rows)
        if model.decoder:
            encoded = model.body.states(prompts, NO_DROPOUT, model.operations)[-1]
            empty = self.empty_caches(tf.shape(prompt_rows)[0], filled)
            return empty._replace(memories=self.stack.memories(encoded, prompts))
        lengths = tf.gather(self.lengths, prompt_rows)
        if not self.is_static:
            width = _round_up(tf.reduce_max(lengths), CHUNK_TOKENS)
            prompts = map_tensors(lambda each: each[:, :width], prompts)

        def cache(layer_type: LayerType, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
            return kv_cache.from_prompts(tensors, lengths - 1, self._capacity(layer_type, filled))

        found = self.stack.prefill(replace(prompts, types=None), model.operations, lengths - 1)
        return Caches(self._map_layer_types(cache, found), [])

    def start_chunk(
        self, caches: Caches, filled: tf.Tensor, prompt_rows: tf.Tensor, span: int | None
    ) -> tuple[Chunk, list[KeysValues]]:
        """Returns the chunk, and the empty buffers for its tokens."""
        if span == self.spans[-1]:  # Leaving out the last few tokens is not worth a copy.
            span = None
        positions = {}
        new_positions = filled[:, None] + tf.range(self.chunk_tokens)
        for layer_type, (keys, _) in dict(zip(self.layer_types, caches.own, strict=True)).items():
            if not _is_recurrent(layer_type):
                held = kv_cache.held_positions(filled, tf.shape(keys)[2])[:, :span]
                positions[layer_type] = tf.concat([held, new_positions], 1)
        if span:
            own = self._map_layer_types(
                lambda _, tensors: [each[:, :, :span] for each in tensors], caches.own
            )
            caches = caches._replace(own=own)
        length = self.chunk_tokens if self.is_static else 0
        empty = self._for_each_layer(lambda each: self._zeros(each, tf.shape(filled)[0], length))
        layers = zip(self.layer_types, caches.own, empty, strict=True)
        recent = [cache if _is_recurrent(layer_type) else zeros for layer_type, cache, zeros in layers]
        return Chunk(caches, filled, positions, prompt_rows), recent

    def logits(
        self, chunk: Chunk, index: tf.Tensor, ids: tf.Tensor, recent: list[KeysValues]
    ) -> tuple[tf.Tensor, list[KeysValues]]:
        """Feeds the chunk's token at `index`. Returns float32 logits for the next, and the new buffers."""
        positions = (chunk.filled + index)[:, None]
        newest = Segments(tf.zeros_like(positions), positions)

        def mask_for(layer_type: LayerType) -> AttentionMask:
            if _is_recurrent(layer_type):
                return AttentionMask(None, newest.positions)
            keys = chunk.positions[layer_type]
            if not self.is_static:
                keys = keys[:, : tf.shape(keys)[1] - self.chunk_tokens + index + 1]
            place = index if self.is_static else None
            return self.stack.masks.for_cache(layer_type, newest, _segments_of(keys >= 0, keys), place)

        cross_mask = None
        if chunk.caches.memories:
            sources = take(self.prompts, chunk.prompt_rows)
            cross_mask = cross_attention_mask(newest, _segments_of(sources.examples >= 0, sources.positions))
        if self.stack.spec.max_length:
            # A sequence that reached the model's limit has ended, but its neighbours may not have.
            positions = tf.minimum(positions, self.stack.spec.max_length - 1)
        tokens = Tokens(ids=ids[:, None], positions=positions, examples=newest.examples)
        own, memories = chunk.caches
        masks = self._for_each_layer(mask_for)
        hidden, recent = self.stack.decode(tokens, masks, own, recent, memories, cross_mask)
        return self.model.heads["language"](hidden, noise=NO_DROPOUT), recent

    def end_chunk(self, caches: Caches, recent: list[KeysValues], filled: tf.Tensor) -> Caches:
        own = self._map_layer_types(lambda _, old, new: kv_cache.append(old, new, filled), caches.own, recent)
        return caches._replace(own=own)

    def repeat_for_chunk(
        self, step: Callable[[tf.Tensor, State], State], state: State, is_active: Callable[[State], tf.Tensor]
    ) -> State:
        """Calls `step(index, state)` for each token. XLA runs a loop of known length without the host."""

        def has_work(counted: tuple[tf.Tensor, State]) -> tf.Tensor:
            index, state = counted
            is_left = index < self.chunk_tokens
            return is_left if self.is_static else is_left & self.any_replica(tf.reduce_any(is_active(state)))

        return self.loop(has_work, lambda each: (each[0] + 1, step(*each)), (tf.constant(0), state))[1]

    def loop(
        self, condition: Callable[[State], tf.Tensor], body: Callable[[State], State], state: State
    ) -> State:
        """Under FSDP each turn holds collectives, so `condition` must be the same on all replicas."""

        def varying(tensor: tf.Tensor) -> tf.TensorShape:
            is_cache = tensor.shape.rank == 4
            sizes = [None, tensor.shape[1], None, tensor.shape[3]] if is_cache else [None] * tensor.shape.rank
            return tensor.shape if self.is_static else tf.TensorShape(sizes)

        shapes = tf.nest.map_structure(varying, state)

        def with_shape(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
            return tensor if tensor.shape.is_subtype_of(shape) else tf.ensure_shape(tensor, shape)

        def keeping_shapes(old: State) -> list[State]:
            return [tf.nest.map_structure(with_shape, body(old), shapes)]

        parts = map(self.stack.gatherer.for_loop, (condition, keeping_shapes))
        return tf.while_loop(*parts, [state], [shapes], parallel_iterations=1)[0]
