"""Byte-pair encoding (BPE), over bytes as in GPT-2, or over characters with byte fallback as in Gemma."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.serving.tokenizer import strings

_LOOP_SHAPES = (tf.TensorShape([None]), tf.TensorShape([None]), tf.TensorShape([]))
_NEVER_IN_UTF8 = (0xC0, 0xC1, *range(0xF5, 0x100))


def bytes_to_unicode() -> list[str]:
    """How a byte-level vocabulary spells each byte: as itself if visible in Latin-1, else from U+0100 on."""
    spare = itertools.count(256)
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]


def fallback_token(byte: int) -> str:
    return f"<0x{byte:02X}>"


def spelled_bytes(tokens: list[str]) -> list[bytes | None]:
    """The bytes that each token of a byte-level vocabulary stands for. An added token may spell none."""
    byte_of = {letter: byte for byte, letter in enumerate(bytes_to_unicode())}
    return [bytes(map(byte_of.__getitem__, each)) if set(each) <= byte_of.keys() else None for each in tokens]


class _BPE(tf.Module):
    """Merges each word's best-ranked pair until none is left, in all words at once."""

    def __init__(self, spec: dict, byte_ids: list[int], pieces: dict) -> None:
        """`pieces` gives the id of a text that is one token."""
        super().__init__()
        vocabulary = spec["vocab"]
        merges = [(vocabulary[a], vocabulary[b], vocabulary[a + b]) for a, b in spec["merges"]]
        self.size = max(vocabulary.values()) + 1
        self.no_rank = len(merges)
        id_of_byte = {bytes([byte]): index for byte, index in enumerate(byte_ids)}
        self.byte_ids = strings.table(id_of_byte, tf.string, tf.int64, -1)
        self.piece_ids = strings.table(pieces or {"": -1}, tf.string, tf.int64, -1)
        self.keeps_whole_words = bool(spec.get("ignore_merges"))
        ranks = {a * self.size + b: rank for rank, (a, b, _) in enumerate(merges)}
        self.ranks = strings.table(ranks or {-1: self.no_rank}, tf.int64, tf.int64, self.no_rank)
        self.merged = tf.constant([merged for *_, merged in merges] + [-1], tf.int64)
        # If no merge creates a pair that outranks it, all its occurrences in a word can merge in one round.
        made = {merged: rank for rank, (*_, merged) in enumerate(merges)}
        self.merges_all_at_once = all(
            made.get(part, -1) < rank for rank, merge in enumerate(merges) for part in merge[:2]
        )

    def _as_bytes(self, texts: tf.Tensor) -> tf.RaggedTensor:
        letters = tf.strings.bytes_split(texts)
        ids = letters.with_values(self.byte_ids.lookup(letters.values))
        return strings.keep(ids, ids.values >= 0)

    def _whole_or_split(self, texts: tf.Tensor, split: Callable[[tf.Tensor], Any]) -> tf.RaggedTensor:
        """Each text's own id if it has one, and otherwise the ids from `split`."""
        ids = self.piece_ids.lookup(texts)
        is_whole = ids >= 0
        whole = tf.RaggedTensor.from_row_lengths(ids[is_whole], tf.cast(is_whole, tf.int64), validate=False)
        return tf.concat([whole, split(tf.where(is_whole, b"", texts))], 1)

    def _unmerged(self, words: tf.Tensor) -> tf.RaggedTensor:
        return self._as_bytes(words)

    def __call__(self, words: tf.Tensor) -> tf.RaggedTensor:
        start = (
            self._whole_or_split(words, self._unmerged) if self.keeps_whole_words else self._unmerged(words)
        )
        initial = (start.values, start.value_rowids(), tf.size(start.values) > 0)
        ids, word_ids, _ = tf.while_loop(lambda _, __, changed: changed, self._merge, initial, _LOOP_SHAPES)
        ids = tf.cast(ids, tf.int32)
        return tf.RaggedTensor.from_value_rowids(ids, word_ids, start.nrows(), validate=False)

    def _merge(self, ids: tf.Tensor, word_ids: tf.Tensor, _: tf.Tensor) -> tuple:
        """One round. `word_ids` says which word each id is part of."""
        joinable = tf.pad(word_ids[:-1] == word_ids[1:], [[0, 1]])
        ranks = self.ranks.lookup(ids * self.size + tf.roll(ids, -1, 0))
        ranks = tf.where(joinable, ranks, tf.constant(self.no_rank, tf.int64))
        best = (ranks < self.no_rank) & (ranks == tf.gather(tf.math.segment_min(ranks, word_ids), word_ids))
        indices = tf.range(tf.size(ids))
        if self.merges_all_at_once:
            # Pairs overlap in "aaa", so every other one of a run is merged.
            runs = tf.cumsum(tf.cast(~(best & tf.roll(best, 1, 0)), tf.int32)) - 1
            chosen = best & ((indices - tf.gather(tf.math.segment_min(indices, runs), runs)) % 2 == 0)
        else:
            first_best = tf.math.segment_min(tf.where(best, indices, tf.size(ids)), word_ids)
            chosen = indices == tf.gather(first_best, word_ids)
        left = tf.where(~tf.roll(chosen, 1, 0))[:, 0]
        ids = tf.where(chosen, tf.gather(self.merged, ranks), ids)
        return tf.gather(ids, left), tf.gather(word_ids, left), tf.reduce_any(chosen)


class ByteLevelBPE(_BPE):
    def __init__(self, spec: dict) -> None:
        vocabulary = spec["vocab"]
        byte_ids = [vocabulary.get(letter, -1) for letter in bytes_to_unicode()]
        if -1 in byte_ids and (spec["unk_token"] is not None or spec.get("byte_fallback")):
            raise strings.unsupported("BPE model with an unknown token for missing bytes")
        words = vocabulary if spec.get("ignore_merges") else {}
        pieces = zip(spelled_bytes(list(words)), words.values(), strict=True)
        super().__init__(spec, byte_ids, {piece: index for piece, index in pieces if piece})


class ByteFallbackBPE(_BPE):
    """A character that is not in the vocabulary becomes a token for each of its bytes."""

    def __init__(self, spec: dict) -> None:
        vocabulary = spec["vocab"]
        byte_ids = [vocabulary.get(fallback_token(byte), -1) for byte in range(256)]
        unneeded = {*_NEVER_IN_UTF8, *(byte for byte in range(128) if chr(byte) in vocabulary)}
        missing = {byte for byte, index in enumerate(byte_ids) if index < 0}
        if not spec.get("byte_fallback") or missing - unneeded:
            raise strings.unsupported("BPE model without a ByteLevel pre-tokenizer or full byte fallback")
        longest = math.inf if spec.get("ignore_merges") else 1
        pieces = {piece: index for piece, index in vocabulary.items() if 0 < len(piece) <= longest}
        super().__init__(spec, byte_ids, pieces)

    def _unmerged(self, words: tf.Tensor) -> tf.RaggedTensor:
        letters = strings.characters(words)
        return strings.regroup(letters, self._whole_or_split(letters.values, self._as_bytes))
