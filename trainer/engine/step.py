"""A training step as a value, and the figures that come back from it.

These are named tuples, which TensorFlow passes through its functions field by field. A field holds a
NumPy value on the host and a tensor in a program.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.optim.updater import Outcome


class Step(NamedTuple):
    examples: dict[str, Any]  # by field, each [replicas, micro-batches, ...]
    micro_batches: Any  # how many of those hold examples
    dropout_key: Any
    learning_rate: Any
    share_of: dict[str, Any]  # by loss term: one over its weight in the whole step
    pull: Any = ()  # in the second pass of a loss that spans the step: the gradient of its table

    def of_replica(self, replica: int) -> "Step":
        return self._at(replica)

    def micro_batch(self, index: Any) -> "Step":
        """Of one replica's part."""
        return self._at(index)

    def _at(self, index: Any) -> "Step":
        return self._replace(examples={name: array[index] for name, array in self.examples.items()})


def stacked(steps: Sequence[Step]) -> Step:
    """Steps of one shape, with a new first axis in every field."""
    return tf.nest.map_structure(lambda *values: np.stack(values), *steps)


class Requests(NamedTuple):
    """What a worker asks of the run. The all-reduce sums these, which makes them known to all."""

    stop: Any = False
    save: Any = False


class Figures(NamedTuple):
    losses: dict[str, Any]  # by term
    requests: Requests
    update: Outcome

    def as_row(self) -> tf.Tensor:
        """One buffer for the host to fetch, and not one for each figure."""
        losses = [self.losses[term] for term in sorted(self.losses)]
        return tf.stack([*losses, *self.requests, *self.update])

    @classmethod
    def from_row(cls, terms: Iterable[str], row: Iterable[Any]) -> "Figures":
        cells = iter(row)
        losses = {term: next(cells) for term in sorted(terms)}
        requests = Requests(stop=next(cells), save=next(cells))
        return cls({term: losses[term] for term in terms}, requests, Outcome(*cells))

    @staticmethod
    def row_length(terms: Sequence[str]) -> int:
        return len(terms) + len(Requests._fields) + len(Outcome._fields)
