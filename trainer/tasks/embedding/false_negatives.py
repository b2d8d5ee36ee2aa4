"""Masks false negatives for InfoNCE: candidates that are copies of an anchor or of its positives."""

import array
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_DIGEST = "examples/text_digest"  # 64 bits, stored as two int32 values
_BITS_A_WORD = 16  # so that float32 holds a word exactly


class TextKeys(NamedTuple):
    """Two texts are copies if either key agrees: the model cannot tell equal tokens apart."""

    digest: int
    tokens: bytes


def digest_text(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def encode_digests(texts: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the texts' digests, as the field that `find_keys` reads."""
    return {_DIGEST: np.array(list(map(digest_text, texts)), np.int64).view(np.int32).reshape(-1, 2)}


def find_keys(example: dict[str, np.ndarray]) -> TextKeys:
    digest = np.ascontiguousarray(example[_DIGEST]).view(np.int64).item()
    return TextKeys(digest, example["tokens/ids"].tobytes())


class PositiveScan:
    """Finds an anchor's other positives, which may appear in its step as another row's candidates."""

    def __init__(self) -> None:
        self._pairs = array.array("q")
        self._candidates = array.array("q")

    def add(self, texts: Sequence[str]) -> None:
        digests = list(map(digest_text, texts))
        self._pairs.extend(digests[:2])
        self._candidates.extend(digests[1:])

    def list_pairs(self) -> list[list[int]]:
        """The digests of each anchor that has several positives, with those that occur more than once."""
        pairs = np.unique(np.array(self._pairs, np.int64).reshape(-1, 2), axis=0)
        has_several = np.isin(pairs[:, 0], _find_repeats(pairs[:, 0]))
        occurs_again = np.isin(pairs[:, 1], _find_repeats(np.array(self._candidates, np.int64)))
        return pairs[has_several & occurs_again].tolist()


def _find_repeats(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts > 1]


def group_positives(pairs: Iterable[Sequence[int]]) -> dict[int, set[int]]:
    positives = defaultdict(set)
    for anchor, positive in pairs:
        positives[anchor].add(positive)
    return dict(positives)


def mark_false_negatives(
    records: Sequence[Sequence[TextKeys]], texts_a_record: int, known: Mapping[int, set[int]]
) -> np.ndarray:
    """[anchors, candidates]: the copies of an anchor and of any of its positives, but not the one to pick.

    Each record has `texts_a_record - 1` candidate columns. `known` has positives from elsewhere in the file.
    """
    stride = texts_a_record - 1
    columns: dict[int | bytes, list[int]] = defaultdict(list)
    positives: dict[bytes, set[int | bytes]] = defaultdict(set)
    for row, (anchor, *candidates) in enumerate(records):
        positives[anchor.tokens].update([*anchor, *candidates[0]])
        for offset, candidate in enumerate(candidates):
            for key in candidate:
                columns[key].append(row * stride + offset)
    present = set(columns)
    marks = np.zeros([len(records), len(records) * stride], bool)
    for row, (anchor, *_) in enumerate(records):
        for key in (present & positives[anchor.tokens]) | (present & known.get(anchor.digest, set())):
            marks[row, columns[key]] = True
        marks[row, row * stride] = False
    return marks


def count_words(candidates: int) -> int:
    return -(-candidates // _BITS_A_WORD)


def pack_marks(marks: np.ndarray, candidates: int) -> np.ndarray:
    """Packs the bits into float32 words, so that they fit into an anchor's row of the step's embeddings."""
    spare = count_words(candidates) * _BITS_A_WORD - marks.shape[1]
    packed = np.packbits(np.pad(marks, [(0, 0), (0, spare)]), axis=1, bitorder="little")
    return packed.view("<u2").astype(np.float32)


def unpack_marks(words: tf.Tensor, candidates: int) -> tf.Tensor:
    shifted = tf.bitwise.right_shift(tf.cast(words, tf.int32)[:, :, None], tf.range(_BITS_A_WORD))
    bits = tf.reshape(tf.bitwise.bitwise_and(shifted, 1), [words.shape[0], -1])
    return bits[:, :candidates] > 0
