"""Scores that several tasks share, and the worst mistakes for the report."""

import heapq
from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np

MISTAKES_KEPT = 25


def precision_recall_f1(right: float, predicted: float, true: float) -> dict[str, float]:
    return {
        "precision": float(right / predicted) if predicted else 0.0,
        "recall": float(right / true) if true else 0.0,
        "f1": float(2 * right / (predicted + true)) if right else 0.0,
    }


def per_class(names: Sequence[str], right: Any, predicted: Any, true: Any) -> dict[str, dict[str, float]]:
    return {
        name: precision_recall_f1(*counts) | {"support": int(counts[2])}
        for name, *counts in zip(names, right, predicted, true, strict=True)
    }


def class_scores(names: Sequence[str], right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> dict:
    """Macro averages over the classes that occur or are predicted, as scikit-learn takes them."""
    classes = per_class(names, right, predicted, true)
    present = [scores for scores, seen in zip(classes.values(), predicted + true, strict=True) if seen]
    averages = {
        name: sum(scores[name] for scores in present) / max(1, len(present))
        for name in ("precision", "recall", "f1")
    }
    return averages | {"per_class": classes}


class Worst:
    """Keeps the mistakes with the highest loss."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, dict[str, Any]]] = []
        self._seen = 0

    def add(self, loss: SupportsFloat, text: str, expected: Any, predicted: Any) -> None:
        self._seen += 1
        mistake = {"text": text, "expected": expected, "predicted": predicted, "loss": float(loss)}
        keep = heapq.heappush if len(self._heap) < MISTAKES_KEPT else heapq.heappushpop
        keep(self._heap, (float(loss), -self._seen, mistake))

    def listed(self) -> list[dict[str, Any]]:
        return [mistake for _, _, mistake in sorted(self._heap, reverse=True)]
