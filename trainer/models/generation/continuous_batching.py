"""Greedy decoding and sampling, with continuous batching: a sequence that ends gives its slot to the next."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from trainer.layers.attention.masks import KeysValues
from trainer.models.batch import GenerationSlots
from trainer.models.generation.decoder import Caches, Chunk, Decoder, take
from trainer.models.generation.logits import NOT_FINITE, GenerationConfig, among, choose, constrain, is_finite
from trainer.tracing.functions import tensors_in, with_tensors


class _Slots(NamedTuple):
    """For each slot, the sequence that it is generating."""

    is_active: tf.Tensor
    row: tf.Tensor  # among the prompts
    step: tf.Tensor  # how many tokens it has generated
    latest: tf.Tensor  # the token to feed next


class _State(NamedTuple):
    slots: _Slots
    caches: Caches
    started: tf.Tensor  # how many of the queue's sequences have had a slot
    new: tf.Tensor  # [rows + 1, max_new_tokens]; free slots write to the last row


class _Decoding(NamedTuple):
    slots: _Slots
    recent: list[KeysValues]
    new: tf.Tensor


@dataclass(frozen=True)
class _Queue:
    """The real rows, longest first, so that the prompts of one prefill need little padding."""

    rows: tf.Tensor
    count: tf.Tensor
    prompts: tf.Tensor  # numbers the prompts along the queue; equal neighbours share a number, and a prefill

    @classmethod
    def of(cls, decoder: Decoder) -> "_Queue":
        lengths = decoder.prompt_lengths
        rows = tf.math.top_k(lengths, tf.size(lengths)).indices
        prompts = take(decoder.prompts, rows)
        ids = tf.where(prompts.examples >= 0, prompts.ids, -1)
        if prompts.types is not None:
            ids = tf.concat([ids, prompts.types], 1)
        differs = tf.cast(tf.reduce_any(ids[1:] != ids[:-1], 1), tf.int32)
        return cls(rows, _count(lengths > 0), tf.cumsum(tf.pad(differs, [[1, 0]])))

    def at(self, values: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """Places beyond the queue's end give its last value."""
        return tf.gather(values, tf.clip_by_value(places, 0, tf.size(self.rows) - 1))

    def first_places(self, prompts: tf.Tensor) -> tf.Tensor:
        """Where each of these prompts first stands, or the queue's end."""
        return tf.minimum(_count(self.prompts < prompts[..., None]), self.count)


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.int32), -1)


def _select_rows(flags: tf.Tensor, chosen: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    """Select copies whole rows, which on a CPU is much faster than tf.where's broadcast."""
    return tf.raw_ops.Select(condition=flags, x=chosen, y=others)


class ContinuousBatching:
    def __init__(self, decoder: Decoder, search: GenerationConfig, limits: GenerationSlots | None) -> None:
        self.decoder = decoder
        self.search = search
        self.queue = _Queue.of(decoder)
        self.rows = decoder.prompts.ids.shape[0] if decoder.is_static else tf.size(decoder.lengths)
        minimum = min if decoder.is_static else tf.minimum
        self.slot_count = minimum(self.rows, limits.sequences) if limits else self.rows
        self.prefill_rows = minimum(self.rows, limits.prompts) if limits else self.rows

    def run(self) -> tf.Tensor:
        decoder = self.decoder
        zeros = tf.zeros([self.slot_count], tf.int32)
        state = _State(
            _Slots(zeros > 0, zeros, zeros, zeros),
            decoder.empty_caches(self.slot_count, zeros),
            tf.constant(0),
            tf.fill([self.rows + 1, self.search.max_new_tokens], -1),
        )
        new = decoder.loop(self._has_work, self._refill_and_decode, state).new[:-1]
        return tf.where(tf.reduce_any(new == NOT_FINITE, 1, keepdims=True), NOT_FINITE, new)

    def _has_work(self, state: _State) -> tf.Tensor:
        is_waiting = state.started < self.queue.count
        return self.decoder.any_replica(is_waiting | tf.reduce_any(state.slots.is_active))

    def _refill_and_decode(self, state: _State) -> _State:
        decoder = self.decoder
        state = decoder.loop(lambda each: decoder.any_replica(self._can_refill(each)), self._refill, state)
        for span in decoder.spans:
            condition = functools.partial(self._can_decode, span)
            state = decoder.loop(condition, functools.partial(self._decode_chunk, span), state)
        return state

    def _count_cached(self, slots: _Slots) -> tf.Tensor:
        return tf.where(slots.is_active, tf.gather(self.decoder.lengths, slots.row) - 1 + slots.step, 0)

    def _next_in_queue(self, state: _State) -> tuple[tf.Tensor, tf.Tensor]:
        """The number of the first prompt that waits, and how many sequences one prefill could start."""
        first = self.queue.at(self.queue.prompts, state.started)
        return first, self.queue.first_places(first + self.prefill_rows) - state.started

    def _can_refill(self, state: _State) -> tf.Tensor:
        """A prefill costs about the same for few sequences, so it waits until several slots are free."""
        _, ready = self._next_in_queue(state)
        return (ready > 0) & (_count(~state.slots.is_active) >= tf.minimum(ready, (self.slot_count + 1) // 2))

    def _refill(self, state: _State) -> _State:
        decoder = self.decoder
        queue = self.queue
        first, ready = self._next_in_queue(state)
        is_free = ~state.slots.is_active
        turns = tf.cumsum(tf.cast(is_free, tf.int32), exclusive=True)
        starts = is_free & (turns < ready)
        places = state.started + turns
        rows = queue.at(queue.rows, places)
        fresh = _Slots(starts, rows, tf.zeros_like(rows), tf.gather(decoder.history[:, -1], rows))
        slots = tf.nest.map_structure(functools.partial(tf.where, starts), fresh, state.slots)

        sources = tf.where(starts, queue.at(queue.prompts, places) - first, 0)
        count = self.prefill_rows if decoder.is_static else tf.reduce_max(sources) + 1
        filled = self._count_cached(slots)
        prefilled = decoder.prefill(queue.at(queue.rows, queue.first_places(first + tf.range(count))), filled)
        caches = decoder.resize(state.caches, filled)
        pairs = zip(tensors_in(take(prefilled, sources)), tensors_in(caches), strict=True)
        caches = with_tensors(caches, [_select_rows(starts, new, old) for new, old in pairs])
        return _State(slots, caches, state.started + _count(starts), state.new)

    def _can_decode(self, span: int | None, state: _State) -> tf.Tensor:
        must_leave = self._can_refill(state)
        if span:
            must_leave |= tf.reduce_max(self._count_cached(state.slots)) > span
        any_replica = self.decoder.any_replica
        return any_replica(tf.reduce_any(state.slots.is_active)) & ~any_replica(must_leave)

    def _drop_unwanted_slots(self, state: _State) -> _State:
        """Once nothing waits, a free slot is only work. One stays, since FSDP's replicas loop together."""
        is_kept = state.slots.is_active | (state.started < self.queue.count)
        kept = tf.math.top_k(tf.cast(is_kept, tf.int32), tf.maximum(_count(is_kept), 1)).indices
        held = (state.slots, state.caches)
        slots, caches = tf.cond(tf.reduce_all(is_kept), lambda: held, lambda: take(held, kept))
        return state._replace(slots=slots, caches=caches)

    def _decode_chunk(self, span: int | None, state: _State) -> _State:
        decoder = self.decoder
        if not decoder.is_static:
            state = self._drop_unwanted_slots(state)
        filled = self._count_cached(state.slots)
        caches = decoder.resize(state.caches, filled)
        chunk, recent = decoder.start_chunk(caches, filled, state.slots.row, span)
        slots, recent, new = decoder.repeat_for_chunk(
            functools.partial(self._decode_token, chunk),
            _Decoding(state.slots, recent, state.new),
            lambda each: each.slots.is_active,
        )
        return _State(slots, decoder.end_chunk(caches, recent, filled), state.started, new)

    def _decode_token(self, chunk: Chunk, index: tf.Tensor, state: _Decoding) -> _Decoding:
        decoder = self.decoder
        search = self.search
        slots = state.slots
        logits, recent = decoder.logits(chunk, index, slots.latest, state.recent)
        history, so_far, examples, room = take(
            (decoder.history, state.new, decoder.prompts.examples[:, 0], decoder.room), slots.row
        )
        scores = constrain(logits, search, history, so_far, slots.step)
        ids = choose(scores, search, examples, slots.step)
        is_sound = is_finite(logits)
        cells = tf.stack([tf.where(slots.is_active, slots.row, self.rows), slots.step], 1)
        new = tf.tensor_scatter_nd_update(state.new, cells, tf.where(is_sound, ids, NOT_FINITE))
        goes_on = slots.is_active & is_sound & ~among(ids, search.end_ids) & (slots.step + 1 < room)
        steps = slots.step + tf.cast(goes_on, tf.int32)
        return _Decoding(_Slots(goes_on, slots.row, steps, tf.where(goes_on, ids, 0)), recent, new)
