"""Generation settings, logits processors and sampling. They apply in the same order as in transformers."""

from dataclasses import dataclass

import tensorflow as tf

from trainer.layers.dropout import mix

BANNED = float("-inf")
NOT_FINITE = -2  # replaces all new ids of a row whose logits were not finite


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    max_new_tokens: int
    end_ids: tuple[int, ...] = ()
    start_id: int = 0
    min_new_tokens: int = 0
    min_length: int = 0  # counts the prompt, or the decoder's start token
    beams: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    length_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    early_stopping: bool | str = False
    forced_first_id: int | None = None
    forced_last_ids: tuple[int, ...] = ()
    seed: int = 0


def among(ids: tf.Tensor, choices: tuple[int, ...]) -> tf.Tensor:
    return tf.reduce_any(ids[..., None] == tf.constant(choices, tf.int32), -1)


def is_finite(logits: tf.Tensor) -> tf.Tensor:
    """For each row. One value that is not finite spoils the sum."""
    return tf.math.is_finite(tf.reduce_sum(logits, -1))


def _marked(ids: tf.Tensor, vocabulary: int) -> tf.Tensor:
    """Returns a [rows, vocabulary] mask of the ids that occur in each row. Negative ids are ignored."""
    rows = tf.shape(ids)[0]
    flat = tf.where(ids >= 0, ids + vocabulary * tf.range(rows)[:, None], -1)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(flat, tf.float32), flat, rows * vocabulary)
    return tf.reshape(counts > 0, [rows, vocabulary])


def _completing_a_repeat(sequences: tf.Tensor, filled: tf.Tensor, size: int) -> tf.Tensor:
    padded = tf.pad(sequences, [[0, 0], [size - 1, 0]], constant_values=-1)
    width = tf.shape(sequences)[1]
    repeats = sequences >= 0
    for offset in range(size - 1):
        earlier = padded[:, offset : offset + width]
        repeats &= (earlier >= 0) & (earlier == tf.gather(padded, filled + offset, batch_dims=1))
    return tf.where(repeats, sequences, -1)


def constrain(
    scores: tf.Tensor, search: GenerationConfig, history: tf.Tensor, new: tf.Tensor, steps: tf.Tensor
) -> tf.Tensor:
    """Applies the penalties and bans. `history` and `new` hold -1 where there is no token."""
    vocabulary = scores.shape[-1]
    step = steps[:, None]
    sequences = tf.concat([history, new], 1)
    ids = tf.range(vocabulary)
    length = tf.reduce_sum(tf.cast(sequences >= 0, tf.int32), 1, keepdims=True)
    if (penalty := search.repetition_penalty) != 1:
        penalised = tf.where(scores < 0, scores * penalty, scores / penalty)
        scores = tf.where(_marked(sequences, vocabulary), penalised, scores)
    if search.no_repeat_ngram_size:
        repeats = _completing_a_repeat(sequences, tf.shape(history)[1] + step, search.no_repeat_ngram_size)
        scores = tf.where(_marked(repeats, vocabulary), BANNED, scores)
    if search.min_new_tokens or search.min_length:
        too_short = (step < search.min_new_tokens) | (length < search.min_length)
        scores = tf.where(too_short & among(ids, search.end_ids), BANNED, scores)
    if search.forced_first_id is not None:
        scores = tf.where(length == 1, tf.where(ids == search.forced_first_id, 0.0, BANNED), scores)
    if search.forced_last_ids:
        forced = tf.where(among(ids, search.forced_last_ids), 0.0, BANNED)
        scores = tf.where(step == search.max_new_tokens - 1, forced, scores)
    return scores


def _sample_from_all(scores: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """The Gumbel-max trick needs no sort. Rounding changes its pick only if the top two nearly tie."""
    bits = mix(keys[:, None], tf.range(scores.shape[-1])[None])
    uniform = (tf.cast(tf.bitwise.right_shift(bits, tf.constant(9, tf.uint32)), tf.float32) + 0.5) / 2**23
    return tf.argmax(scores - tf.math.log(-tf.math.log(uniform)), -1, tf.int32)


def choose(scores: tf.Tensor, search: GenerationConfig, examples: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """Picks the next ids, greedily or by top-k and top-p sampling keyed by the seed, example and step."""
    if not search.temperature:
        return tf.argmax(scores, -1, tf.int32)
    bits = mix(mix(mix(tf.constant(0, tf.uint32), search.seed % 2**32), examples), steps)
    if not search.top_k and search.top_p == 1:
        return _sample_from_all(scores / search.temperature, bits)
    vocabulary = scores.shape[-1]
    ranked, ids = tf.math.top_k(scores / search.temperature, min(search.top_k or vocabulary, vocabulary))
    shares = tf.nn.softmax(ranked)
    if search.top_p < 1:
        before = tf.cumsum(shares, -1, exclusive=True)
        shares = tf.where((before < search.top_p) | (before == 0), shares, 0.0)
    uniform = tf.cast(tf.bitwise.right_shift(bits, tf.constant(8, tf.uint32)), tf.float32) / 2**24
    bounds = tf.cumsum(shares, -1)
    passed = tf.reduce_sum(tf.cast(bounds < uniform[:, None] * bounds[:, -1:], tf.int32), -1)
    return tf.gather(ids, passed, batch_dims=1)
