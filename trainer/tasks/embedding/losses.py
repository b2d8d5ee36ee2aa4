"""The losses of embeddings, by any of the similarities of sentence-transformers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from more_itertools import chunked

from trainer.tasks.embedding.data import TextGroup
from trainer.tasks.embedding.false_negatives import TextKeys, group_positives, mark_false_negatives

SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")  # The last two are distances, negated.
_ABSENT = -1e9  # the logit of a masked candidate
LEAST_SQUARE = 1e-12  # A square root has no gradient at zero.


def compare_pairs(first: tf.Tensor, second: tf.Tensor, similarity: str) -> tf.Tensor:
    """Returns the similarity of corresponding vectors, which lie along the last axis."""
    if similarity == "manhattan":
        return -tf.reduce_sum(tf.abs(first - second), -1)
    if similarity == "euclidean":
        return -tf.sqrt(tf.maximum(tf.reduce_sum(tf.square(first - second), -1), LEAST_SQUARE))
    if similarity == "cosine":
        first, second = tf.math.l2_normalize(first, -1), tf.math.l2_normalize(second, -1)
    return tf.reduce_sum(first * second, -1)


def compare_all(first: tf.Tensor, second: tf.Tensor, similarity: str) -> tf.Tensor:
    """Returns the similarity of each row of `first` to each row of `second`."""
    if similarity == "manhattan":
        return compare_pairs(first[:, None], second[None], similarity)
    if similarity == "cosine":
        first, second = tf.math.l2_normalize(first, -1), tf.math.l2_normalize(second, -1)
    products = tf.matmul(first, second, transpose_b=True)
    if similarity != "euclidean":
        return products
    squares = tf.reduce_sum(tf.square(first), -1)[:, None] + tf.reduce_sum(tf.square(second), -1)
    return -tf.sqrt(tf.maximum(squares - 2 * products, LEAST_SQUARE))


def info_nce_loss(
    vectors: tf.Tensor, present: tf.Tensor, false_negatives: tf.Tensor, similarity: str, scale: float
) -> tf.Tensor:
    """MultipleNegativesRankingLoss, summed: each anchor must pick its positive from all the other texts.

    `vectors` is [records, texts, embedding size], with the anchors first and the positives second.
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
    """CoSENT over all pairs at once: of any two, the one with the higher score must be more similar."""
    logits = scale * compare_pairs(vectors[:, 0], vectors[:, 1], similarity)
    is_lower = (scores[:, None] < scores[None]) & present[:, :1] & present[None, :, 0]
    gaps = tf.where(is_lower, logits[:, None] - logits[None], _ABSENT)
    return tf.reduce_logsumexp(tf.concat([[0.0], tf.reshape(gaps, [-1])], 0))


def matryoshka_loss(
    loss: Callable[..., tf.Tensor], sizes: Sequence[int] | None, vectors: tf.Tensor, *arguments: Any
) -> tf.Tensor:
    """MatryoshkaLoss: the sum of `loss` over each size's first features, which are normalised again."""
    if not sizes:
        return loss(vectors, *arguments)
    return tf.add_n([loss(tf.math.l2_normalize(vectors[..., :size], -1), *arguments) for size in sizes])


def average_loss(
    groups: Sequence[TextGroup],
    vectors: Sequence[np.ndarray],
    keys: Sequence[list[TextKeys]],
    batch_size: int,
    similarity: str,
    scale: float,
    sizes: Sequence[int] | None,
) -> float:
    """The mean training loss, over batches in the file's order. Scored pairs have no keys."""
    is_scored = groups[0].score is not None
    loss = functools.partial(matryoshka_loss, cosent_loss if is_scored else info_nce_loss, sizes)
    known = group_positives((own[0].digest, own[1].digest) for own in keys if own)
    losses = []
    for step in chunked(range(len(groups)), batch_size):
        counts = np.array([len(vectors[index]) for index in step])
        present = np.arange(counts.max()) < counts[:, None]
        padded = np.zeros([*present.shape, vectors[0].shape[1]], np.float32)
        padded[present] = np.concatenate([vectors[index] for index in step])
        if is_scored:
            targets = np.array([groups[index].score for index in step], np.float32)
        else:
            targets = mark_false_negatives([keys[index] for index in step], counts.max(), known)
        losses.append(float(loss(tf.constant(padded), tf.constant(present), targets, similarity, scale)))
    return sum(losses) / len(losses if is_scored else groups)
