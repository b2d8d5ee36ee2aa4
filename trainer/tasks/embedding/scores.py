"""How well embeddings rank: correlation for scored pairs, and retrieval metrics for the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from more_itertools import chunked

from trainer.metrics.classification import WorstMistakes, correlations
from trainer.metrics.ranking import mean_scores, rank_relevant, score_ranks
from trainer.tasks.base import Scores
from trainer.tasks.embedding.data import TextGroup
from trainer.tasks.embedding.false_negatives import TextKeys
from trainer.tasks.embedding.losses import LEAST_SQUARE, compare_all, compare_pairs

_SIMILARITIES_AT_ONCE = 2**24


class EmbeddedDocument(NamedTuple):
    text: str
    vector: np.ndarray
    keys: TextKeys


def pair_scores(groups: Sequence[TextGroup], vectors: Sequence[np.ndarray], similarity: str) -> Scores:
    from scipy.stats import rankdata  # slow to import

    wanted = np.array([group.score for group in groups])
    pairs = np.stack(vectors)
    found = compare_pairs(pairs[:, 0], pairs[:, 1], similarity).numpy()
    worst = WorstMistakes()
    misplaced = np.abs(rankdata(wanted) - rankdata(found)) / len(groups)
    for group, closeness, distance in zip(groups, found, misplaced, strict=True):
        if distance:
            worst.add(distance, " | ".join(group.texts), group.score, round(float(closeness), 3))
    return Scores(correlations(wanted, found), worst.to_list())


def _normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.maximum(np.sum(vectors**2, -1, keepdims=True), LEAST_SQUARE))


def retrieval_scores(
    groups: Sequence[TextGroup],
    vectors: Sequence[np.ndarray],
    keys: Sequence[Sequence[TextKeys]],
    similarity: str,
    further: Sequence[EmbeddedDocument] = (),
    recall_at: Sequence[int] = (),
) -> Scores:
    """Each distinct anchor searches all positives, negatives and `further` documents for its own positives.

    As in the loss, texts with the same tokens are one, and an anchor does not find a copy of itself.
    """
    queries: dict[bytes, np.ndarray] = {}
    documents = {each.keys.tokens: each.vector for each in further}
    text_of = {each.keys.tokens: each.text for each in further}
    missing = {own[1].tokens for own in keys} - documents.keys() if further else set()
    for group, own, own_keys in zip(groups, vectors, keys, strict=True):
        tokens = [key.tokens for key in own_keys]
        queries.setdefault(tokens[0], own[0])
        documents.update(zip(tokens[1:], own[1:], strict=True))
        text_of.update(zip(tokens, group.texts, strict=True))
    texts = [text_of[tokens] for tokens in documents]
    index_of: dict[int | bytes, int] = {tokens: index for index, tokens in enumerate(documents)}
    index_of |= {each.keys.digest: index_of[each.keys.tokens] for each in further}
    index_of |= {key.digest: index_of[key.tokens] for own_keys in keys for key in own_keys[1:]}
    relevant: dict[bytes, set[int]] = {query: set() for query in queries}
    copies: dict[bytes, set[int]] = {query: set() for query in queries}
    for anchor, positive, *_ in keys:
        relevant[anchor.tokens].add(index_of[positive.tokens])
        copies[anchor.tokens].update(index_of[key] for key in anchor if key in index_of)
    corpus = np.stack(list(documents.values()))
    if similarity == "cosine":
        # TensorFlow's rounding of a norm depends on the row's position, which would break ties.
        corpus = _normalise(corpus)
        queries = {query: _normalise(vector) for query, vector in queries.items()}
        similarity = "dot"
    corpus = tf.constant(corpus)
    values_a_query = len(texts) * (corpus.shape[1] if similarity == "manhattan" else 1)
    worst = WorstMistakes()
    each = []
    for chunk in chunked(queries, max(1, _SIMILARITIES_AT_ONCE // values_a_query)):
        asked = np.stack([queries[query] for query in chunk])
        for query, found in zip(chunk, compare_all(asked, corpus, similarity).numpy(), strict=True):
            wanted = sorted(relevant[query])
            found[list(copies[query] - relevant[query])] = -np.inf
            ranks = rank_relevant(found, wanted)
            each.append(score_ranks(ranks, recall_at))
            if ranks[0] > 1:
                margin = found.max() - found[wanted].max()
                worst.add(margin, text_of[query], texts[wanted[0]], texts[found.argmax()])
    notes = [f"{len(missing):,} of the positives are not in Data.corpus, and were added to it."] * bool(
        missing
    )
    return Scores(mean_scores(each), worst.to_list(), notes=notes)
