"""The losses and scores of embeddings. All vectors here have a length of one."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from trainer.tasks.base import Scores, in_chunks
from trainer.tasks.metrics import Worst, correlations
from trainer.tasks.text_groups import TextGroup

_ABSENT = -1e9  # a logit that counts for nothing
_TOP = 10
_COSINES_AT_ONCE = 2**24


def ranking_loss(vectors: tf.Tensor, present: tf.Tensor, scale: float) -> tf.Tensor:
    """Summed over anchors: each must pick its positive from all the positives and negatives.

    `vectors` is [records, texts, width], with the anchors first and the positives second.
    """
    candidates = tf.reshape(vectors[:, 1:], [-1, vectors.shape[-1]])
    logits = scale * tf.matmul(vectors[:, 0], candidates, transpose_b=True)
    logits = tf.where(tf.reshape(present[:, 1:], [1, -1]), logits, _ABSENT)
    positives = tf.range(vectors.shape[0]) * (vectors.shape[1] - 1)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(positives, logits)
    return tf.reduce_sum(tf.where(present[:, 0], losses, 0.0))


def cosent_loss(vectors: tf.Tensor, present: tf.Tensor, scores: tf.Tensor, scale: float) -> tf.Tensor:
    """One figure for all the pairs: of any two, the one with the higher score must have the higher cosine."""
    cosines = scale * tf.reduce_sum(vectors[:, 0] * vectors[:, 1], -1)
    is_lower = (scores[:, None] < scores[None]) & present[:, :1] & present[None, :, 0]
    gaps = tf.where(is_lower, cosines[:, None] - cosines[None], _ABSENT)
    return tf.reduce_logsumexp(tf.concat([[0.0], tf.reshape(gaps, [-1])], 0))


def pair_scores(groups: Sequence[TextGroup], vectors: Sequence[np.ndarray]) -> Scores:
    from scipy.stats import rankdata  # slow to import

    wanted = np.array([group.score for group in groups])
    cosines = np.array([first @ second for first, second in vectors])
    worst = Worst()
    misplaced = np.abs(rankdata(wanted) - rankdata(cosines)) / len(groups)
    for group, cosine, distance in zip(groups, cosines, misplaced, strict=True):
        if distance:
            worst.add(distance, " | ".join(group.texts), group.score, round(float(cosine), 3))
    return Scores(correlations(wanted, cosines), worst.listed())


def _ranked_hits(cosines: np.ndarray, relevant: list[int]) -> np.ndarray:
    """The ranks of the relevant texts, from 1. Ties count against them, so equal vectors score nothing."""
    own = np.sort(cosines[relevant])[::-1]
    others = np.delete(cosines, relevant)
    return np.array([place + 1 + np.count_nonzero(others >= cosine) for place, cosine in enumerate(own)])


def retrieval_scores(groups: Sequence[TextGroup], vectors: Sequence[np.ndarray]) -> Scores:
    """Each distinct anchor searches all distinct positives and negatives, for any positive of its own."""
    queries: dict[str, np.ndarray] = {}
    documents: dict[str, np.ndarray] = {}
    for group, own in zip(groups, vectors, strict=True):
        queries.setdefault(group.texts[0], own[0])
        documents.update(zip(group.texts[1:], own[1:], strict=True))
    texts = list(documents)
    place_of = {text: place for place, text in enumerate(texts)}
    relevant: dict[str, set[int]] = {query: set() for query in queries}
    for group in groups:
        relevant[group.texts[0]].add(place_of[group.texts[1]])
    corpus = np.stack(list(documents.values()))
    worst = Worst()
    each = []
    for chunk in in_chunks(queries, max(1, _COSINES_AT_ONCE // len(corpus))):
        for query, cosines in zip(
            chunk, np.stack([queries[query] for query in chunk]) @ corpus.T, strict=True
        ):
            wanted = sorted(relevant[query])
            ranks = _ranked_hits(cosines, wanted)
            each.append(_of_ranks(ranks))
            if ranks[0] > 1:
                worst.add(
                    cosines.max() - cosines[wanted].max(), query, texts[wanted[0]], texts[cosines.argmax()]
                )
    means = np.mean(each, 0).tolist()
    return Scores(dict(zip(("accuracy_at_1", "mrr_at_10", "ndcg_at_10"), means, strict=True)), worst.listed())


def _of_ranks(ranks: np.ndarray) -> tuple[float, float, float]:
    gained = np.sum(1 / np.log2(ranks[ranks <= _TOP] + 1))
    most = np.sum(1 / np.log2(np.arange(min(len(ranks), _TOP)) + 2))
    return float(ranks[0] == 1), 1 / ranks[0] if ranks[0] <= _TOP else 0.0, gained / most
