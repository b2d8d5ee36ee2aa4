"""The inputs of a training step, and the metrics that come back from it.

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
_WEIGHT = f"{_SCALAR}share/"


class Step(NamedTuple):
    examples: dict[str, Any]  # by field, each [replicas, micro-batches, ...]
    micro_batches: Any  # how many of those hold examples
    dropout_key: Any
    learning_rate: Any
    loss_weights: dict[str, Any]  # by loss term: one over its denominator in the whole step
    from_first_pass: Any = ()  # in a second pass: GradCache's cached gradient, or each expert's load

    def micro_batch(self, replica: int, index: int) -> "Step":
        return self._replace(examples={name: array[replica, index] for name, array in self.examples.items()})

    def fields(self) -> dict[str, np.ndarray]:
        """On the host: every array as [replicas, micro-batches, ...], the scalars included."""
        scalars = {_LEARNING_RATE: self.learning_rate, _DROPOUT_KEY: self.dropout_key}
        scalars |= {_WEIGHT + term: weight for term, weight in self.loss_weights.items()}
        leading = self.examples["tokens/ids"].shape[:2]
        return {name: np.full(leading, value) for name, value in scalars.items()} | self.examples

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Step":
        """One micro-batch, from its part of `fields`."""
        return cls(
            examples={name: array for name, array in fields.items() if not name.startswith(_SCALAR)},
            micro_batches=1,
            dropout_key=fields[_DROPOUT_KEY],
            learning_rate=fields[_LEARNING_RATE],
            loss_weights={
                name.removeprefix(_WEIGHT): weight
                for name, weight in fields.items()
                if name.startswith(_WEIGHT)
            },
        )


def read_loss_terms(packed: Packed) -> list[str]:
    """The loss terms of a packed step."""
    return [field.name.removeprefix(_WEIGHT) for field in packed.fields if field.name.startswith(_WEIGHT)]


def read_learning_rate(packed: Packed) -> tf.Tensor:
    """The rate comes first in a replica's buffer, so nothing else need be unpacked."""
    return tf.bitcast(packed.buffer[0, 0], tf.float32)


class Requests(NamedTuple):
    """What a worker asks of the run. The all-reduce sums these, which makes them known to all."""

    stop: Any = False
    save: Any = False


class StepMetrics(NamedTuple):
    losses: dict[str, Any]  # by term
    requests: Requests
    update: UpdateStats

    def as_row(self) -> tf.Tensor:
        """Stacks the metrics, so that the host fetches them in one copy."""
        losses = [self.losses[term] for term in sorted(self.losses)]
        return tf.stack([*losses, *self.requests, *self.update])

    @classmethod
    def from_row(cls, terms: Iterable[str], row: Iterable[Any]) -> "StepMetrics":
        values = iter(row)
        losses = {term: next(values) for term in sorted(terms)}
        requests = Requests(stop=next(values), save=next(values))
        return cls({term: losses[term] for term in terms}, requests, UpdateStats(*values))

    @staticmethod
    def row_length(terms: Sequence[str]) -> int:
        return len(terms) + len(Requests._fields) + len(UpdateStats._fields)
