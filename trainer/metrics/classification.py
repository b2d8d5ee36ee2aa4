"""Precision, recall, F1 and correlations, and the worst mistakes for the report."""

import bisect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

import numpy as np

MISTAKES_KEPT = 25


@dataclass(frozen=True)
class ClassScorer:
    """Scores predicted classes, as ids or as multi-hot [examples, classes]. The id -1 means no class."""

    names: Sequence[str]
    true: np.ndarray
    predicted: np.ndarray
    counts: np.ndarray | None = None  # how often each pair occurs

    @classmethod
    def from_counts(cls, pairs: Mapping[tuple[str | None, str | None], int]) -> "ClassScorer":
        """Builds one from a count of each pair of a true and a predicted name."""
        names = sorted({name for pair in pairs for name in pair if name is not None})
        id_of = {name: index for index, name in enumerate(names)} | {None: -1}
        true = np.array([id_of[name] for name, _ in pairs])
        predicted = np.array([id_of[name] for _, name in pairs])
        return cls(names, true, predicted, np.array(list(pairs.values())))

    def _scores(self, classes: Sequence[int], average: str | None) -> tuple[Any, ...]:
        from sklearn.metrics import precision_recall_fscore_support  # slow to import

        true = self.true
        predicted = self.predicted
        if true.ndim == 2:  # scikit-learn would read a single multi-hot column as ids, so add one.
            true, predicted = (np.pad(multi_hot, [(0, 0), (0, 1)]) for multi_hot in (true, predicted))
        with warnings.catch_warnings():
            # With many classes, scikit-learn warns that this may be a regression task.
            warnings.filterwarnings("ignore", "The number of unique classes")
            return precision_recall_fscore_support(
                true, predicted, labels=classes, average=average, sample_weight=self.counts, zero_division=0
            )

    def per_class(self) -> dict[str, dict[str, float]]:
        if not self.names:
            return {}
        columns = self._scores(range(len(self.names)), None)
        return {
            name: {
                "precision": float(precision),
                "recall": float(recall),
                "f1": float(f1),
                "support": int(support),
            }
            for name, precision, recall, f1, support in zip(self.names, *columns, strict=True)
        }

    def average_scores(self, average: Literal["micro", "macro"]) -> dict[str, float]:
        """Averages over the classes that occur or are predicted."""
        if self.true.ndim == 2:
            present = np.flatnonzero((self.true | self.predicted).any(0))
        else:
            present = np.setdiff1d(np.union1d(self.true, self.predicted), [-1])
        if not len(present):
            return {"precision": 0.0, "recall": 0.0, "f1": 0.0}
        precision, recall, f1, _ = self._scores(present.tolist(), average)
        return {"precision": float(precision), "recall": float(recall), "f1": float(f1)}


def best_threshold(true: np.ndarray, scores: np.ndarray) -> float:
    """The threshold, of three digits, that gives these [examples, labels] the highest micro F1."""
    candidates = np.arange(1, 1000) / 1000

    def count_above(values: np.ndarray) -> np.ndarray:
        return values.size - np.searchsorted(np.sort(values, None), candidates.astype(np.float32), "right")

    f1 = count_above(scores[true > 0]) / np.maximum(count_above(scores) + true.sum(), 1)
    best = np.flatnonzero(f1 == f1.max())
    return float(candidates[best[len(best) // 2]])  # The middle of a tie has the widest margin.


def correlations(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    from scipy import stats  # slow to import

    varied = np.ptp(true) > 0 and np.ptp(predicted) > 0
    return {
        "pearson": float(stats.pearsonr(true, predicted)[0]) if varied else 0.0,
        "spearman": float(stats.spearmanr(true, predicted)[0]) if varied else 0.0,
    }


class WorstMistakes:
    """Keeps the mistakes with the highest loss."""

    def __init__(self) -> None:
        self._worst: list[dict[str, Any]] = []

    def add(self, loss: SupportsFloat, text: str, expected: Any, predicted: Any) -> None:
        mistake = {"text": text, "expected": expected, "predicted": predicted, "loss": float(loss)}
        bisect.insort(self._worst, mistake, key=lambda each: -each["loss"])
        del self._worst[MISTAKES_KEPT:]

    def to_list(self) -> list[dict[str, Any]]:
        return list(self._worst)
