"""Pairs of segments for BERT's next-sentence and ALBERT's sentence-order objective."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np
from more_itertools import chunked, constrained_batches, flatten, sliced

from trainer.data.batching.order import uniform
from trainer.tokenization import blocks
from trainer.tokenization.tokenizer import Tokenizer

Pair = tuple[list[int], list[int]]
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=。)")


def _make_segments(sentences: Iterable[list[int]], size: int) -> Iterator[list[int]]:
    """Runs of whole sentences, of at most `size` tokens. Only a longer sentence is cut."""
    pieces = flatten(sliced(sentence, size) for sentence in sentences)
    return (list(flatten(run)) for run in constrained_batches(pieces, size))


def _encode_sentences(encoder: Tokenizer, document: Iterable[str]) -> Iterator[list[int]]:
    """The ids of the whole document, sentence by sentence."""
    lines = (f"\n{line}" if number else line for number, line in enumerate(document))
    return blocks.ids_by_piece(encoder, (text for line in lines for text in _SENTENCE_END.split(line)))


def make_pairs(encoder: Tokenizer, lines: Iterable[str], size: int) -> Iterator[Pair]:
    """Neighbouring segments of one document. An empty line ends a document."""
    for has_text, document in itertools.groupby(lines, key=lambda line: bool(line.strip())):
        if not has_text:
            continue
        sentences = _encode_sentences(encoder, document)
        for first, *second in chunked(_make_segments(sentences, size), 2):
            middle = -(-len(first) // 2)
            yield (first, second[0]) if second else (first[:middle], first[middle:])


def corrupt_pairs(pairs: list[Pair], objective: str, first_index: int) -> tuple[list[Pair], np.ndarray]:
    """Makes about half of the pairs false. Returns all pairs, and labels that are 1 for the false ones."""
    false = np.flatnonzero(uniform(first_index + np.arange(len(pairs))) < 0.5)
    changed = list(pairs)
    labels = np.zeros(len(pairs), np.int32)
    # For next_sentence, the false pairs swap second segments with those half a chunk away.
    for index, partner in zip(false, np.roll(false, len(false) // 2), strict=True):
        if objective == "sentence_order":
            changed[index] = (pairs[index][1], pairs[index][0])
            labels[index] = 1
        elif partner != index:
            changed[index] = (pairs[index][0], pairs[partner][1])
            labels[index] = 1
    return changed, labels
