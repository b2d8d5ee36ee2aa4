"""Beam search, as transformers does it."""

import functools
from typing import NamedTuple

import tensorflow as tf

from trainer.layers.attention.masks import MASK_VALUE, KeysValues
from trainer.models.generation.decoder import Caches, Chunk, Decoder, take
from trainer.models.generation.logits import NOT_FINITE, GenerationConfig, among, constrain, is_finite


class _Beams(NamedTuple):
    step: tf.Tensor
    latest: tf.Tensor  # [rows * beams]
    running: tf.Tensor  # [rows, beams, max_new_tokens]
    running_scores: tf.Tensor
    finished: tf.Tensor
    finished_scores: tf.Tensor
    ended: tf.Tensor  # [rows]: whether no running beam can still beat a finished one


class _Decoding(NamedTuple):
    beams: _Beams
    recent: list[KeysValues]
    ancestors: tf.Tensor  # for each beam, the one that it was when the chunk began


def _pick(values: tf.Tensor, which: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, which, batch_dims=1)


class BeamSearch:
    def __init__(self, decoder: Decoder, search: GenerationConfig) -> None:
        self.decoder = decoder
        self.search = search
        self.rows = tf.shape(decoder.prompts.ids)[0]
        self.prompt_rows = tf.range(self.rows * search.beams) // search.beams
        self.history = tf.gather(decoder.history, self.prompt_rows)

    def run(self) -> tf.Tensor:
        decoder = self.decoder
        search = self.search
        blank = tf.fill([self.rows, search.beams, search.max_new_tokens], -1)
        nothing = tf.fill([self.rows, search.beams], MASK_VALUE)
        only_first = tf.where(tf.range(search.beams) == 0, 0.0, nothing)
        is_padding = decoder.prompt_lengths == 0
        beams = _Beams(tf.constant(0), self.history[:, -1], blank, only_first, blank, nothing, is_padding)
        caches = decoder.prefill(tf.range(self.rows), decoder.lengths - 1)
        state = (beams, take(caches, self.prompt_rows))
        for span in decoder.spans:
            condition = functools.partial(self._can_decode, span)
            state = decoder.loop(condition, functools.partial(self._decode_chunk, span), state)
        return state[0].finished[:, 0]

    def _count_cached(self, beams: _Beams) -> tf.Tensor:
        return tf.gather(tf.where(beams.ended, 0, self.decoder.lengths - 1 + beams.step), self.prompt_rows)

    def _can_decode(self, span: int | None, state: tuple[_Beams, Caches]) -> tf.Tensor:
        beams, _ = state
        any_replica = self.decoder.any_replica
        has_work = any_replica(~tf.reduce_all(beams.ended))
        return has_work & ~any_replica(tf.reduce_max(self._count_cached(beams)) > span) if span else has_work

    def _decode_chunk(self, span: int | None, state: tuple[_Beams, Caches]) -> tuple[_Beams, Caches]:
        decoder = self.decoder
        beams, caches = state
        filled = self._count_cached(beams)
        caches = decoder.resize(caches, filled)
        chunk, recent = decoder.start_chunk(caches, filled, self.prompt_rows, span)
        beams, recent, ancestors = decoder.repeat_for_chunk(
            functools.partial(self._decode_token, chunk),
            _Decoding(beams, recent, tf.range(tf.size(self.prompt_rows))),
            lambda each: ~each.beams.ended,
        )
        return beams, decoder.end_chunk(caches._replace(own=take(caches.own, ancestors)), recent, filled)

    def _decode_token(self, chunk: Chunk, index: tf.Tensor, state: _Decoding) -> _Decoding:
        # All beams of a prompt have the same memories, so those need no reordering.
        chunk = chunk._replace(caches=chunk.caches._replace(own=take(chunk.caches.own, state.ancestors)))
        logits, recent = self.decoder.logits(chunk, index, state.beams.latest, state.recent)
        beams, parents = self._extend(state.beams, logits)
        return _Decoding(beams, *take((recent, state.ancestors), parents))

    def _extend(self, state: _Beams, logits: tf.Tensor) -> tuple[_Beams, tf.Tensor]:
        """Returns the beams after one more token, and the flat index of each one's parent."""
        search = self.search
        beams = search.beams
        room = self.decoder.room
        # Keep enough candidates that `beams` of them continue even if every beam's best are end tokens.
        candidates = beams * max(2, 1 + len(search.end_ids))
        vocabulary = logits.shape[-1]
        length = tf.cast(state.step + 1, tf.float32)
        so_far = tf.reshape(state.running, [-1, search.max_new_tokens])
        # A chunk may run on after the limit, when every row has ended.
        steps = tf.fill(tf.shape(state.latest), tf.minimum(state.step, search.max_new_tokens - 1))
        scores = constrain(tf.nn.log_softmax(logits), search, self.history, so_far, steps)
        scores += tf.reshape(state.running_scores, [-1, 1])
        scores, choices = tf.math.top_k(tf.reshape(scores, [self.rows, beams * vocabulary]), candidates)
        parents = choices // vocabulary
        ids = choices % vocabulary
        is_here = tf.range(search.max_new_tokens) == state.step
        extended = tf.where(is_here, ids[..., None], _pick(state.running, parents))
        full = state.step + 1 >= room
        ends = among(ids, search.end_ids) | full[:, None]

        counts = ends & (tf.range(candidates) < beams) & ~state.ended[:, None]
        offered = tf.where(counts, scores / length**search.length_penalty, 2 * MASK_VALUE)
        finished_scores, kept = tf.math.top_k(tf.concat([state.finished_scores, offered], 1), beams)
        finished = _pick(tf.concat([state.finished, extended], 1), kept)

        running_scores, going = tf.math.top_k(tf.where(ends, MASK_VALUE, scores), beams)
        hopes = (search.length_penalty > 0) & (search.early_stopping == "never")
        best_length = tf.where(hopes, tf.cast(room, tf.float32), length)
        best = running_scores[:, 0] / best_length**search.length_penalty
        worst = finished_scores[:, -1]
        cannot_improve = (worst > MASK_VALUE) if search.early_stopping is True else best <= worst
        faults = ~is_finite(tf.reshape(logits, [self.rows, -1])) & ~state.ended
        extended_beams = _Beams(
            state.step + 1,
            tf.reshape(_pick(ids, going), [-1]),
            _pick(extended, going),
            running_scores,
            tf.where(faults[:, None, None], NOT_FINITE, finished),
            tf.where(faults[:, None], 0.0, finished_scores),  # so that no later beam replaces it
            state.ended | full | cannot_improve | faults,
        )
        return extended_beams, tf.reshape(_pick(parents, going) + beams * tf.range(self.rows)[:, None], [-1])
