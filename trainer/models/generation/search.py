"""Greedy decoding, sampling and beam search, each as one compilable loop for each size of the KV cache."""

import functools
import itertools
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.layers.attention.masks import MASK_VALUE
from trainer.models.generation.kv_cache import Decoder, extend_caches
from trainer.models.generation.logits import GenerationConfig, among, choose, constrain
from trainer.models.stack import Tokens
from trainer.models.transformer import Transformer

NOT_FINITE = -2  # replaces all new ids of a row whose logits were not finite


def generate(model: Transformer, prompts: Tokens, search: GenerationConfig) -> tf.Tensor:
    """Returns the [rows, max_new_tokens] new ids for unpacked prompts, padded with -1."""
    decoder = Decoder(model, prompts, search.start_id, search.max_new_tokens, search.beams)
    examples = prompts.examples[:, 0]
    limit = decoder.stack.spec.max_length or 2**30
    room = tf.minimum(search.max_new_tokens, limit - decoder.lengths[:: search.beams] + 1)
    return (_beam_search if search.beams > 1 else _single_path)(decoder, search, examples, room)


def _loop(decoder: Decoder, body: Any, state: Any) -> Any:
    """Under FSDP each turn holds collectives, so all replicas loop until the last has finished."""

    def has_work(room: int, state: Any) -> tf.Tensor:
        return decoder.stack.gatherer.any_replica(~tf.reduce_all(state.ended) & (state.step < room))

    def keeping_shapes(old: Any) -> list[Any]:
        return [tf.nest.map_structure(lambda new, like: tf.ensure_shape(new, like.shape), body(old), old)]

    for filled, room in itertools.pairwise([0, *decoder.rooms]):
        if filled:
            state = state._replace(caches=extend_caches(state.caches, room - filled))
        condition = functools.partial(has_work, room)
        (state,) = tf.while_loop(condition, keeping_shapes, [state], parallel_iterations=1)
    return state


def _find_faults(logits: tf.Tensor, ended: tf.Tensor) -> tf.Tensor:
    """Finds the unfinished rows that have a non-finite logit in any beam."""
    by_row = tf.reshape(tf.math.is_finite(logits), [tf.shape(ended)[0], -1])
    return ~tf.reduce_all(by_row, 1) & ~ended


class _Path(NamedTuple):
    step: tf.Tensor
    latest: tf.Tensor
    new: tf.Tensor
    ended: tf.Tensor
    caches: Any


def _single_path(
    decoder: Decoder, search: GenerationConfig, examples: tf.Tensor, room: tf.Tensor
) -> tf.Tensor:
    slots = tf.range(search.max_new_tokens)

    def body(path: _Path) -> _Path:
        logits, caches = decoder.logits(path.latest, path.step, path.caches)
        scores = constrain(logits, search, decoder.history, path.new, path.step)
        ids = choose(scores, search, examples, path.step)
        new = tf.where((slots == path.step) & ~path.ended[:, None], ids[:, None], path.new)
        ended = path.ended | among(ids, search.end_ids) | (path.step + 1 >= room)
        faults = _find_faults(logits, path.ended)
        new = tf.where(faults[:, None], NOT_FINITE, new)
        return _Path(path.step + 1, ids, new, ended | faults, caches)

    blank = tf.fill([tf.shape(examples)[0], search.max_new_tokens], -1)
    start = _Path(tf.constant(0), decoder.history[:, -1], blank, examples < 0, decoder.caches)
    return _loop(decoder, body, start).new


class _Beams(NamedTuple):
    step: tf.Tensor
    latest: tf.Tensor  # [rows * beams]
    running: tf.Tensor  # [rows, beams, max_new_tokens]
    running_scores: tf.Tensor
    finished: tf.Tensor
    finished_scores: tf.Tensor
    ended: tf.Tensor  # [rows]: whether no running beam can still beat a finished one
    caches: Any


def _beam_search(
    decoder: Decoder, search: GenerationConfig, examples: tf.Tensor, room: tf.Tensor
) -> tf.Tensor:
    rows = tf.shape(examples)[0]
    beams = search.beams
    slots = tf.range(search.max_new_tokens)
    # Keep enough candidates that `beams` of them continue even if every beam's best are end tokens.
    candidates = beams * max(2, 1 + len(search.end_ids))

    def pick(values: tf.Tensor, which: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, which, batch_dims=1)

    def body(state: _Beams) -> _Beams:
        logits, caches = decoder.logits(state.latest, state.step, state.caches)
        vocabulary = logits.shape[-1]
        length = tf.cast(state.step + 1, tf.float32)
        so_far = tf.reshape(state.running, [-1, search.max_new_tokens])
        scores = constrain(tf.nn.log_softmax(logits), search, decoder.history, so_far, state.step)
        scores = tf.reshape(scores + tf.reshape(state.running_scores, [-1, 1]), [rows, beams * vocabulary])
        scores, choices = tf.math.top_k(scores, candidates)
        parents = choices // vocabulary
        ids = choices % vocabulary
        extended = tf.where(slots == state.step, ids[..., None], pick(state.running, parents))
        full = state.step + 1 >= room
        ends = among(ids, search.end_ids) | full[:, None]

        counts = ends & (tf.range(candidates) < beams) & ~state.ended[:, None]
        offered = tf.where(counts, scores / length**search.length_penalty, 2 * MASK_VALUE)
        finished_scores, kept = tf.math.top_k(tf.concat([state.finished_scores, offered], 1), beams)
        finished = pick(tf.concat([state.finished, extended], 1), kept)

        running_scores, going = tf.math.top_k(tf.where(ends, MASK_VALUE, scores), beams)
        order = tf.reshape(pick(parents, going) + beams * tf.range(rows)[:, None], [-1])
        hoped = search.early_stopping == "never" and search.length_penalty > 0
        best_length = tf.cast(room, tf.float32) if hoped else length
        best = running_scores[:, 0] / best_length**search.length_penalty
        worst = finished_scores[:, -1]
        cannot_improve = (worst > MASK_VALUE) if search.early_stopping is True else best <= worst
        ended = state.ended | full | cannot_improve
        faults = _find_faults(logits, state.ended)
        finished = tf.where(faults[:, None, None], NOT_FINITE, finished)
        finished_scores = tf.where(faults[:, None], 0.0, finished_scores)  # so that no later beam replaces it
        return _Beams(
            state.step + 1,
            tf.reshape(pick(ids, going), [-1]),
            pick(extended, going),
            running_scores,
            finished,
            finished_scores,
            ended | faults,
            tf.nest.map_structure(lambda cache: tf.gather(cache, order), caches),
        )

    blank = tf.fill([rows, beams, search.max_new_tokens], -1)
    nothing = tf.fill([rows, beams], MASK_VALUE)
    only_first = tf.where(tf.range(beams) == 0, 0.0, nothing)
    latest = decoder.history[:, -1]
    start = _Beams(tf.constant(0), latest, blank, only_first, blank, nothing, examples < 0, decoder.caches)
    return _loop(decoder, body, start).finished[:, 0]
