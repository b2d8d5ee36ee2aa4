"""The losses and scores of embeddings, by any of the similarities of sentence-transformers."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from more_itertools import chunked

from trainer.metrics.classification import Worst, correlations
from trainer.tasks.base import Scores
from trainer.tasks.embedding.data import TextGroup
from trainer.tasks.embedding.false_negatives import TextKeys, group_positives, mark_false_negatives

SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")  # The last two are distances, negated.
_ABSENT = -1e9  # a logit that counts for nothing
_LEAST_SQUARE = 1e-12  # A square root has no gradient at zero.
_TOP = 10
_SIMILARITIES_AT_ONCE = 2**24


def compare_pairs(first: tf.Tensor, second: tf.Tensor, similarity: str) -> tf.Tensor:
    """Along the last axis."""
    if similarity == "manhattan":
        return -tf.reduce_sum(tf.abs(first - second), -1)
    if similarity == "euclidean":
        return -tf.sqrt(tf.maximum(tf.reduce_sum(tf.square(first - second), -1), _LEAST_SQUARE))
    if similarity == "cosine":
        first, second = tf.math.l2_normalize(first, -1), tf.math.l2_normalize(second, -1)
    return tf.reduce_sum(first * second, -1)


def compare_all(first: tf.Tensor, second: tf.Tensor, similarity: str) -> tf.Tensor:
    """Each row of `first` with each of `second`."""
    if similarity == "manhattan":
        return compare_pairs(first[:, None], second[None], similarity)
    if similarity == "cosine":
        first, second = tf.math.l2_normalize(first, -1), tf.math.l2_normalize(second, -1)
    products = tf.matmul(first, second, transpose_b=True)
    if similarity != "euclidean":
        return products
    squares = tf.reduce_sum(tf.square(first), -1)[:, None] + tf.reduce_sum(tf.square(second), -1)
    return -tf.sqrt(tf.maximum(squares - 2 * products, _LEAST_SQUARE))


def ranking_loss(
    vectors: tf.Tensor, present: tf.Tensor, false_negatives: tf.Tensor, similarity: str, scale: float
) -> tf.Tensor:
    """InfoNCE, summed over anchors: each must pick its positive from all the positives and negatives.

    `vectors` is [records, texts, width], with the anchors first and the positives second.
    """
    candidates = tf.reshape(vectors[:, 1:], [-1, vectors.shape[-1]])
    logits = scale * compare_all(vectors[:, 0], candidates, similarity)
    counts = tf.reshape(present[:, 1:], [1, -1]) & ~false_negatives
    positives = tf.range(vectors.shape[0]) * (vectors.shape[1] - 1)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(positives, tf.where(counts, logits, _ABSENT))
    return tf.reduce_sum(tf.where(present[:, 0], losses, 0.0))


def cosent_loss(
    vectors: tf.Tensor, present: tf.Tensor, scores: tf.Tensor, similarity: str, scale: float
) -> tf.Tensor:
    """One figure for all the pairs: of any two, the one with the higher score must be the more alike."""
    logits = scale * compare_pairs(vectors[:, 0], vectors[:, 1], similarity)
    is_lower = (scores[:, None] < scores[None]) & present[:, :1] & present[None, :, 0]
    gaps = tf.where(is_lower, logits[:, None] - logits[None], _ABSENT)
    return tf.reduce_logsumexp(tf.concat([[0.0], tf.reshape(gaps, [-1])], 0))


def average_loss(
    groups: Sequence[TextGroup],
    vectors: Sequence[np.ndarray],
    keys: Sequence[list[TextKeys]],
    batch_size: int,
    similarity: str,
    scale: float,
) -> float:
    """As training would have it, in steps that follow the file's order. Scored pairs have no keys."""
    is_scored = groups[0].score is not None
    loss = cosent_loss if is_scored else ranking_loss
    known = group_positives((own[0].digest, own[1].digest) for own in keys if own)
    losses = []
    for step in chunked(range(len(groups)), batch_size):
        counts = np.array([len(vectors[place]) for place in step])
        present = np.arange(counts.max()) < counts[:, None]
        table = np.zeros([*present.shape, vectors[0].shape[1]], np.float32)
        table[present] = np.concatenate([vectors[place] for place in step])
        if is_scored:
            targets = np.array([groups[place].score for place in step], np.float32)
        else:
            targets = mark_false_negatives([keys[place] for place in step], counts.max(), known)
        losses.append(float(loss(tf.constant(table), tf.constant(present), targets, similarity, scale)))
    return sum(losses) / len(losses if is_scored else groups)


def pair_scores(groups: Sequence[TextGroup], vectors: Sequence[np.ndarray], similarity: str) -> Scores:
    from scipy.stats import rankdata  # slow to import

    wanted = np.array([group.score for group in groups])
    pairs = np.stack(vectors)
    found = compare_pairs(pairs[:, 0], pairs[:, 1], similarity).numpy()
    worst = Worst()
    misplaced = np.abs(rankdata(wanted) - rankdata(found)) / len(groups)
    for group, likeness, distance in zip(groups, found, misplaced, strict=True):
        if distance:
            worst.add(distance, " | ".join(group.texts), group.score, round(float(likeness), 3))
    return Scores(correlations(wanted, found), worst.listed())


def _ranked_hits(found: np.ndarray, relevant: list[int]) -> np.ndarray:
    """The ranks of the relevant texts, from 1. Ties count against them, so equal vectors score nothing."""
    own = np.sort(found[relevant])[::-1]
    others = np.delete(found, relevant)
    return np.array([place + 1 + np.count_nonzero(others >= each) for place, each in enumerate(own)])


def _normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.maximum(np.sum(vectors**2, -1, keepdims=True), _LEAST_SQUARE))


def retrieval_scores(
    groups: Sequence[TextGroup],
    vectors: Sequence[np.ndarray],
    keys: Sequence[Sequence[TextKeys]],
    similarity: str,
) -> Scores:
    """Each distinct anchor searches all distinct positives and negatives, for any positive of its own.

    As in the loss, texts with the same tokens are one, and an anchor does not find a copy of itself.
    """
    queries: dict[bytes, np.ndarray] = {}
    documents: dict[bytes, np.ndarray] = {}
    text_of: dict[bytes, str] = {}
    for group, own, own_keys in zip(groups, vectors, keys, strict=True):
        tokens = [key.tokens for key in own_keys]
        queries.setdefault(tokens[0], own[0])
        documents.update(zip(tokens[1:], own[1:], strict=True))
        text_of.update(zip(tokens, group.texts, strict=True))
    texts = [text_of[tokens] for tokens in documents]
    place_of: dict[int | bytes, int] = {tokens: place for place, tokens in enumerate(documents)}
    place_of |= {key.digest: place_of[key.tokens] for own_keys in keys for key in own_keys[1:]}
    relevant: dict[bytes, set[int]] = {query: set() for query in queries}
    copies: dict[bytes, set[int]] = {query: set() for query in queries}
    for anchor, positive, *_ in keys:
        relevant[anchor.tokens].add(place_of[positive.tokens])
        copies[anchor.tokens].update(place_of[key] for key in anchor if key in place_of)
    corpus = np.stack(list(documents.values()))
    if similarity == "cosine":
        # TensorFlow's rounding of a norm depends on the row's place, which would break ties.
        corpus = _normalise(corpus)
        queries = {query: _normalise(vector) for query, vector in queries.items()}
        similarity = "dot"
    corpus = tf.constant(corpus)
    values_a_query = len(texts) * (corpus.shape[1] if similarity == "manhattan" else 1)
    worst = Worst()
    each = []
    for chunk in chunked(queries, max(1, _SIMILARITIES_AT_ONCE // values_a_query)):
        asked = np.stack([queries[query] for query in chunk])
        for query, found in zip(chunk, compare_all(asked, corpus, similarity).numpy(), strict=True):
            wanted = sorted(relevant[query])
            found[list(copies[query] - relevant[query])] = -np.inf
            ranks = _ranked_hits(found, wanted)
            each.append(_of_ranks(ranks))
            if ranks[0] > 1:
                margin = found.max() - found[wanted].max()
                worst.add(margin, text_of[query], texts[wanted[0]], texts[found.argmax()])
    means = np.mean(each, 0).tolist()
    return Scores(dict(zip(("accuracy_at_1", "mrr_at_10", "ndcg_at_10"), means, strict=True)), worst.listed())


def _of_ranks(ranks: np.ndarray) -> tuple[float, float, float]:
    gained = np.sum(1 / np.log2(ranks[ranks <= _TOP] + 1))
    most = np.sum(1 / np.log2(np.arange(min(len(ranks), _TOP)) + 2))
    return float(ranks[0] == 1), 1 / ranks[0] if ranks[0] <= _TOP else 0.0, gained / most
