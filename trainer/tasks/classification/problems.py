"""The kinds of classification: one label, several labels, a number, or a reranker's yes or no."""

from typing import Any

import numpy as np
import tensorflow as tf

from trainer.errors import UserError
from trainer.labels.vocabulary import Labels, is_number
from trainer.metrics.classification import ClassScorer, best_threshold, correlations

LARGEST_CONFUSION = 200  # classes; beyond this the matrix would dwarf the rest of eval.json
_WORTHWHILE_GAIN = 0.01  # in micro F1
_ANSWERS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def _binary_cross_entropy(logits: tf.Tensor, targets: tf.Tensor, weights: Any, smoothing: float) -> tf.Tensor:
    """Each example's mean over its logits. `weights` are those of the positives."""
    smoothed = tf.cast(targets, tf.float32) * (1 - smoothing) + smoothing / 2
    each = weights * smoothed * tf.nn.softplus(-logits) + (1 - smoothed) * tf.nn.softplus(logits)
    return tf.reduce_mean(each, -1)


class SingleLabel:
    name = "single_label"
    stored_as: str | None = "single_label_classification"

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    def target(self, given: Any, where: str) -> Any:
        return self.labels.id_of(given, where)

    def losses(self, logits: tf.Tensor, targets: tf.Tensor, weights: Any, smoothing: float) -> tf.Tensor:
        """Each example's loss, as torch.nn.CrossEntropyLoss weighs and smooths it."""
        classes = logits.shape[-1]
        smoothed = tf.one_hot(targets, classes) * (1 - smoothing) + smoothing / classes
        return -tf.reduce_sum(smoothed * weights * tf.nn.log_softmax(logits), -1)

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
        scorer = ClassScorer(names, true, predicted)
        scores = {
            "accuracy": float(np.mean(true == predicted)),
            **scorer.average_scores("macro"),
            "per_class": scorer.per_class(),
        }
        if len(names) <= LARGEST_CONFUSION:
            counts = np.bincount(true * len(names) + predicted, minlength=len(names) ** 2)
            scores["confusion"] = {"labels": names, "counts": counts.reshape(len(names), -1).tolist()}
        return scores


class MultiLabel(SingleLabel):
    name = "multi_label"
    stored_as = "multi_label_classification"
    threshold = 0.5  # A label is predicted if its score is above this.

    def target(self, given: Any, where: str) -> Any:
        present = np.zeros(len(self.labels.names), np.int32)
        present[[self.labels.id_of(label, where) for label in given]] = 1
        return present

    def losses(self, logits: tf.Tensor, targets: tf.Tensor, weights: Any, smoothing: float) -> tf.Tensor:
        return _binary_cross_entropy(logits, targets, weights, smoothing)

    def scores(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(logits)

    def decide(self, scores: np.ndarray) -> Any:
        return (scores > np.float32(self.threshold)).astype(np.int32)

    def named(self, target: Any) -> Any:
        return [self.labels.names[index] for index in np.flatnonzero(target)]

    def served_label(self, scores: tf.Tensor) -> tf.Tensor:
        """A signature has no ragged outputs, so absent labels are empty strings."""
        return tf.where(scores > self.threshold, self.labels.names, "")

    def metrics(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        scorer = ClassScorer(self.labels.names, true, predicted)
        return {
            "accuracy": float(np.mean((true == predicted).all(1))),
            "micro_f1": scorer.average_scores("micro")["f1"],
            **scorer.average_scores("macro"),
            "per_class": scorer.per_class(),
        }

    def advise_on_threshold(self, true: np.ndarray, scores: np.ndarray) -> list[str]:
        """Suggests a better threshold. To estimate its gain, each half of the rows gets the other's."""
        halves = [np.arange(len(true)) % 2 == half for half in (0, 1)]
        predicted = np.zeros_like(true)
        for half in halves:
            predicted[half] = scores[half] > best_threshold(true[~half], scores[~half])
        current, hoped = (self.metrics(true, each)["micro_f1"] for each in (self.decide(scores), predicted))
        if hoped < current + _WORTHWHILE_GAIN:
            return []
        return [
            f"At the threshold of {self.threshold:g}, micro_f1 is {current:.3f}. "
            f"Classification.threshold={best_threshold(true, scores):g} would give about {hoped:.3f}, by "
            "cross-validation. It was chosen on these rows, so score it on others."
        ]


class Regression(SingleLabel):
    name = "regression"
    stored_as: str | None = "regression"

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


def to_probability(label: str) -> float | None:
    """None unless the label is a number from 0 to 1, or says yes or no."""
    if not is_number(label):
        return _ANSWERS.get(label.lower())
    number = float(label.replace(",", "."))
    return number if 0 <= number <= 1 else None


class Binary(Regression):
    """One logit, learnt by binary cross-entropy, as sentence-transformers trains a CrossEncoder."""

    name = "binary"
    stored_as = None  # transformers has no name for it

    def __init__(self, labels: Labels, gives_logits: bool = False) -> None:
        super().__init__(labels)
        self.gives_logits = gives_logits

    def target(self, given: Any, where: str) -> Any:
        probability = to_probability(given)
        if probability is None:
            raise UserError(
                f"{where}: the label is {given!r}, but a reranker's labels are from 0 to 1. For other "
                'numbers, set Classification.problem="regression".'
            )
        return probability

    def losses(self, logits: tf.Tensor, targets: tf.Tensor, weights: Any, smoothing: float) -> tf.Tensor:
        return _binary_cross_entropy(logits, targets[:, None], weights, smoothing)

    def scores(self, logits: tf.Tensor) -> tf.Tensor:
        return logits if self.gives_logits else tf.sigmoid(logits)

    def metrics(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        from scipy.special import expit  # slow to import
        from sklearn.metrics import average_precision_score

        probabilities = expit(predicted) if self.gives_logits else predicted
        is_relevant = true > 0.5
        is_chosen = probabilities > 0.5
        scorer = ClassScorer(["1"], is_relevant[:, None], is_chosen[:, None])
        ranking = average_precision_score(is_relevant, predicted) if is_relevant.any() else 0.0
        return {
            "accuracy": float(np.mean(is_relevant == is_chosen)),
            **scorer.average_scores("micro"),
            "average_precision": float(ranking),
            **super().metrics(true, probabilities),
        }


PROBLEMS = {problem.name: problem for problem in (SingleLabel, MultiLabel, Regression, Binary)}
