"""Scores for a ranking of documents, with the definitions of sentence-transformers' evaluators."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

_TOP = 10


def rank_relevant(found: np.ndarray, relevant: Sequence[int]) -> np.ndarray:
    """The ranks of the relevant texts, from 1. Ties count against them, so equal scores earn nothing."""
    own = np.sort(found[relevant])[::-1]
    others = np.delete(found, relevant)
    return np.array([index + 1 + np.count_nonzero(others >= each) for index, each in enumerate(own)])


def score_ranks(ranks: np.ndarray, recall_at: Sequence[int] = ()) -> dict[str, float]:
    """One query's scores, from the ranks of its relevant documents in rising order."""
    gained = np.sum(1 / np.log2(ranks[ranks <= _TOP] + 1))
    most = np.sum(1 / np.log2(np.arange(min(len(ranks), _TOP)) + 2))
    return {
        "accuracy_at_1": float(ranks[0] == 1),
        "mrr_at_10": 1 / ranks[0] if ranks[0] <= _TOP else 0.0,
        "ndcg_at_10": gained / most,
        **{f"recall_at_{count}": float(np.mean(ranks <= count)) for count in recall_at},
    }


def mean_scores(by_query: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([scores[name] for scores in by_query])) for name in by_query[0]}


def reranking_scores(queries: Sequence[str], is_relevant: np.ndarray, found: np.ndarray) -> dict[str, float]:
    """Each query ranks its own rows. One with no relevant row scores 0. Empty if no query has two rows."""
    rows = defaultdict(list)
    for index, query in enumerate(queries):
        rows[query].append(index)
    if len(rows) == len(queries):
        return {}
    by_query = []
    for own in rows.values():
        scores = dict.fromkeys(("map", "mrr_at_10", "ndcg_at_10"), 0.0)
        if relevant := np.flatnonzero(is_relevant[own]).tolist():
            ranks = rank_relevant(found[own], relevant)
            average_precision = float(np.mean(np.arange(1, len(ranks) + 1) / ranks))
            every = score_ranks(ranks) | {"map": average_precision}
            scores = {name: every[name] for name in scores}
        by_query.append(scores)
    return mean_scores(by_query)
