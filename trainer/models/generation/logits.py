"""Generation settings, logits processors and sampling. They apply in the same order as in transformers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.layers.dropout import mix
from trainer.models.batch import Batch

BANNED = float("-inf")
NOT_FINITE = -2  # replaces all new ids of a row whose logits were not finite


# A batch may carry these settings in two fields, so that one traced graph serves all their values.
_COUNTS = ("max_new_tokens", "min_new_tokens", "min_length", "beams", "top_k", "no_repeat_ngram_size", "seed")
_FACTORS = ("temperature", "top_p", "repetition_penalty", "length_penalty")
_CARRIED = {"examples/search_counts": (np.int32, _COUNTS), "examples/search_factors": (np.float32, _FACTORS)}


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """After `with_values_of`, the numbers that a batch carried are tensors."""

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

    def as_fields(self, examples: int) -> dict[str, np.ndarray]:
        """Fields hold int32, so the seed gives its lower 32 bits, and a larger top_k still means all."""
        seed = int(np.uint32(self.seed % 2**32).view(np.int32))
        values = vars(self) | {"seed": seed, "top_k": min(self.top_k, 2**31 - 1)}
        return {
            field: np.array([[values[name] for name in names]] * examples, dtype)
            for field, (dtype, names) in _CARRIED.items()
        }

    def with_values_of(self, batch: Batch) -> "GenerationConfig":
        values: dict[str, Any] = {}
        for field, (_, names) in _CARRIED.items():
            if field in batch:
                values |= zip(names, tf.unstack(batch[field][tf.argmax(batch.example_mask)]), strict=True)
        return replace(self, **values)


def _either(condition: Any, if_true: Callable[[], tf.Tensor], if_false: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Only one branch is traced if the condition is no tensor."""
    if tf.is_tensor(condition):
        return tf.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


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


def _completing_a_repeat(sequences: tf.Tensor, filled: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """The ids that followed an earlier occurrence of the latest `size - 1` tokens, and -1 elsewhere."""
    padded = tf.pad(sequences, [[0, 0], [size - 1, 0]], constant_values=-1)
    offsets = tf.range(size - 1)
    earlier = tf.gather(padded, tf.range(tf.shape(sequences)[1])[:, None] + offsets, axis=1)
    latest = tf.gather(padded, filled + offsets, batch_dims=1)
    return tf.where(tf.reduce_all((earlier >= 0) & (earlier == latest[:, None]), -1), sequences, -1)


def constrain(
    scores: tf.Tensor, search: GenerationConfig, history: tf.Tensor, new: tf.Tensor, steps: tf.Tensor
) -> tf.Tensor:
    """Applies the penalties and bans. `history` and `new` hold -1 where there is no token."""
    vocabulary = scores.shape[-1]
    step = steps[:, None]
    sequences = tf.concat([history, new], 1)
    ids = tf.range(vocabulary)
    length = tf.reduce_sum(tf.cast(sequences >= 0, tf.int32), 1, keepdims=True)
    penalty = search.repetition_penalty

    def penalise() -> tf.Tensor:
        penalised = tf.where(scores < 0, scores * penalty, scores / penalty)
        return tf.where(_marked(sequences, vocabulary), penalised, scores)

    def ban_repeats() -> tf.Tensor:
        width = tf.shape(sequences)[1] if sequences.shape[1] is None else sequences.shape[1]
        size = tf.minimum(search.no_repeat_ngram_size, width + 1)  # No longer one can occur.
        repeats = _completing_a_repeat(sequences, tf.shape(history)[1] + step, size)
        return tf.where(_marked(repeats, vocabulary), BANNED, scores)

    def ban_ending() -> tf.Tensor:
        too_short = (step < search.min_new_tokens) | (length < search.min_length)
        return tf.where(too_short & among(ids, search.end_ids), BANNED, scores)

    scores = _either(penalty != 1, penalise, lambda: scores)
    scores = _either(search.no_repeat_ngram_size > 0, ban_repeats, lambda: scores)
    scores = _either((search.min_new_tokens > 0) | (search.min_length > 0), ban_ending, lambda: scores)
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


def _sample_from_top(scores: tf.Tensor, keys: tf.Tensor, search: GenerationConfig) -> tf.Tensor:
    vocabulary = scores.shape[-1]
    count = _either(
        search.top_k > 0, lambda: tf.minimum(search.top_k, vocabulary), lambda: tf.constant(vocabulary)
    )
    ranked, ids = tf.math.top_k(scores, count)
    shares = tf.nn.softmax(ranked)

    def keep_nucleus() -> tf.Tensor:
        before = tf.cumsum(shares, -1, exclusive=True)
        return tf.where((before < search.top_p) | (before == 0), shares, 0.0)

    bounds = tf.cumsum(_either(search.top_p < 1, keep_nucleus, lambda: shares), -1)
    uniform = tf.cast(tf.bitwise.right_shift(keys, tf.constant(8, tf.uint32)), tf.float32) / 2**24
    passed = tf.reduce_sum(tf.cast(bounds < uniform[:, None] * bounds[:, -1:], tf.int32), -1)
    return tf.gather(ids, passed, batch_dims=1)


def choose(scores: tf.Tensor, search: GenerationConfig, examples: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """Picks the next ids, greedily or by top-k and top-p sampling keyed by the seed, example and step."""

    def sample() -> tf.Tensor:
        seed = search.seed if tf.is_tensor(search.seed) else search.seed % 2**32
        keys = mix(mix(mix(tf.constant(0, tf.uint32), seed), examples), steps)
        tempered = scores / search.temperature
        return _either(
            (search.top_k == 0) & (search.top_p == 1),
            lambda: _sample_from_all(tempered, keys),
            lambda: _sample_from_top(tempered, keys, search),
        )

    return _either(search.temperature > 0, sample, lambda: tf.argmax(scores, -1, tf.int32))
