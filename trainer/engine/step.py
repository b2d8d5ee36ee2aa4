"""A training step as a value, and the figures that come back from it.

These are named tuples, which TensorFlow passes through its functions field by field. A field holds a
NumPy value on the host and a tensor in a program.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.engine.packed import Packed
from trainer.optim.optimizer import UpdateStats

_SCALAR = "step/"
_LEARNING_RATE = f"{_SCALAR}learning_rate"
_DROPOUT_KEY = f"{_SCALAR}dropout_key"
_SHARE = f"{_SCALAR}share/"


class Step(NamedTuple):
    examples: dict[str, Any]  # by field, each [replicas, micro-batches, ...]
    micro_batches: Any  # how many of those hold examples
    dropout_key: Any
    learning_rate: Any
    loss_weights: dict[str, Any]  # by loss term: one over its weight in the whole step
    cached_gradient: Any = ()  # In GradCache's second pass: the gradient of all the step's embeddings.

    def micro_batch(self, replica: int, index: int) -> "Step":
        return self._replace(examples={name: array[replica, index] for name, array in self.examples.items()})

    def fields(self) -> dict[str, np.ndarray]:
        """On the host: every array as [replicas, micro-batches, ...], the scalars included."""
        scalars = {_LEARNING_RATE: self.learning_rate, _DROPOUT_KEY: self.dropout_key}
        scalars |= {_SHARE + term: share for term, share in self.loss_weights.items()}
        leading = self.examples["tokens/ids"].shape[:2]
        return {name: np.full(leading, value) for name, value in scalars.items()} | self.examples

    @classmethod
    def of_fields(cls, fields: Mapping[str, Any]) -> "Step":
        """One micro-batch, from its part of `fields`."""
        return cls(
            examples={name: array for name, array in fields.items() if not name.startswith(_SCALAR)},
            micro_batches=1,
            dropout_key=fields[_DROPOUT_KEY],
            learning_rate=fields[_LEARNING_RATE],
            loss_weights={
                name.removeprefix(_SHARE): share for name, share in fields.items() if name.startswith(_SHARE)
            },
        )


def terms_of(packed: Packed) -> list[str]:
    """The loss terms of a packed step."""
    return [field.name.removeprefix(_SHARE) for field in packed.fields if field.name.startswith(_SHARE)]


def learning_rate_of(packed: Packed) -> tf.Tensor:
    """From a replica's [micro-batches, words]. The rate comes first, so nothing else need be unpacked."""
    return tf.bitcast(packed.words[0, 0], tf.float32)


class Requests(NamedTuple):
    """What a worker asks of the run. The all-reduce sums these, which makes them known to all."""

    stop: Any = False
    save: Any = False


class StepMetrics(NamedTuple):
    losses: dict[str, Any]  # by term
    requests: Requests
    update: UpdateStats

    def as_row(self) -> tf.Tensor:
        """One buffer for the host to fetch, and not one for each figure."""
        losses = [self.losses[term] for term in sorted(self.losses)]
        return tf.stack([*losses, *self.requests, *self.update])

    @classmethod
    def from_row(cls, terms: Iterable[str], row: Iterable[Any]) -> "StepMetrics":
        cells = iter(row)
        losses = {term: next(cells) for term in sorted(terms)}
        requests = Requests(stop=next(cells), save=next(cells))
        return cls({term: losses[term] for term in terms}, requests, UpdateStats(*cells))

    @staticmethod
    def row_length(terms: Sequence[str]) -> int:
        return len(terms) + len(Requests._fields) + len(UpdateStats._fields)
