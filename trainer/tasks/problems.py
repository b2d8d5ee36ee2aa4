"""The three kinds of classification: one label, several labels, or a number."""

from typing import Any

import numpy as np
import tensorflow as tf

from trainer.tasks.labels import Labels
from trainer.tasks.metrics import Decisions, correlations

LARGEST_CONFUSION = 200  # classes; beyond this the matrix would dwarf the rest of eval.json


class SingleLabel:
    name = "single_label"
    stored_as = "single_label_classification"

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    def target(self, given: Any, where: str) -> Any:
        return self.labels.id_of(given, where)

    def losses(self, logits: tf.Tensor, targets: tf.Tensor, weights: Any, smoothing: float) -> tf.Tensor:
        """Each example's loss, as torch.nn.CrossEntropyLoss weighs and smooths it."""
        classes = logits.shape[-1]
        wanted = tf.one_hot(targets, classes) * (1 - smoothing) + smoothing / classes
        return -tf.reduce_sum(wanted * weights * tf.nn.log_softmax(logits), -1)

    def scores(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(logits)

    def decide(self, scores: np.ndarray) -> Any:
        return scores.argmax(-1)

    def named(self, target: Any) -> Any:
        return self.labels.names[target]

    def served_label(self, scores: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.labels.names, tf.argmax(scores, -1))

    def metrics(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        names = self.labels.names
        decisions = Decisions(names, true, predicted)
        scores = {
            "accuracy": float(np.mean(true == predicted)),
            **decisions.averaged("macro"),
            "per_class": decisions.per_class(),
        }
        if len(names) <= LARGEST_CONFUSION:
            cells = np.bincount(true * len(names) + predicted, minlength=len(names) ** 2)
            scores["confusion"] = {"labels": names, "counts": cells.reshape(len(names), -1).tolist()}
        return scores


class MultiLabel(SingleLabel):
    name = "multi_label"
    stored_as = "multi_label_classification"

    def target(self, given: Any, where: str) -> Any:
        present = np.zeros(len(self.labels.names), np.int32)
        present[[self.labels.id_of(label, where) for label in given]] = 1
        return present

    def losses(self, logits: tf.Tensor, targets: tf.Tensor, weights: Any, smoothing: float) -> tf.Tensor:
        wanted = tf.cast(targets, tf.float32) * (1 - smoothing) + smoothing / 2
        each = weights * wanted * tf.nn.softplus(-logits) + (1 - wanted) * tf.nn.softplus(logits)
        return tf.reduce_mean(each, -1)

    def scores(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(logits)

    def decide(self, scores: np.ndarray) -> Any:
        return (scores > 0.5).astype(np.int32)

    def named(self, target: Any) -> Any:
        return [self.labels.names[index] for index in np.flatnonzero(target)]

    def served_label(self, scores: tf.Tensor) -> tf.Tensor:
        """A signature has no ragged outputs, so absent labels are empty strings."""
        return tf.where(scores > 0.5, self.labels.names, "")

    def metrics(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        decisions = Decisions(self.labels.names, true, predicted)
        return {
            "accuracy": float(np.mean((true == predicted).all(1))),
            "micro_f1": decisions.averaged("micro")["f1"],
            **decisions.averaged("macro"),
            "per_class": decisions.per_class(),
        }


class Regression(SingleLabel):
    name = "regression"
    stored_as = "regression"

    def target(self, given: Any, where: str) -> Any:
        return float(given)

    def losses(self, logits: tf.Tensor, targets: tf.Tensor, weights: Any, smoothing: float) -> tf.Tensor:
        return tf.square(logits[:, 0] - targets)

    def scores(self, logits: tf.Tensor) -> tf.Tensor:
        return logits

    def decide(self, scores: np.ndarray) -> Any:
        return scores[..., 0]

    def named(self, target: Any) -> Any:
        return float(target)

    def served_label(self, scores: tf.Tensor) -> tf.Tensor:
        return scores[:, 0]

    def metrics(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        errors = true - predicted
        sizes = {"mse": float(np.mean(errors**2)), "mae": float(np.mean(np.abs(errors)))}
        return sizes | correlations(true, predicted)


PROBLEMS = {problem.name: problem for problem in (SingleLabel, MultiLabel, Regression)}
