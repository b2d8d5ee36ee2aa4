"""Which examples make a step when several sources are mixed. A pure function of the seed and the step."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from trainer.data.batching.order import Epochs, hashed, permuted


class MixedOrder(Epochs):
    """The sources lie end to end. Each is read in passes of its own, a new permutation each time."""

    def __init__(self, counts: Sequence[int], weights: Sequence[float], batch_size: int, seed: int) -> None:
        super().__init__(sum(counts), batch_size, seed)
        self.counts = list(counts)
        self._weights = [Fraction(str(weight)) for weight in weights]

    def drawn_by(self, step: int) -> list[int]:
        """How many examples each source has given after that step.

        Each takes its share of what those before it left. So no count ever falls, and they always add up.
        """
        left = step * self.batch_size
        counts = []
        for place, weight in enumerate(self._weights):
            counts.append(math.floor(left * weight / sum(self._weights[place:]) + Fraction(1, 2)))
            left -= counts[-1]
        return counts

    def draws(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The examples of `step`, counted from 1, and for each the pass over its source."""
        examples = []
        passes = []
        spans = zip(self.counts, self.drawn_by(step - 1), self.drawn_by(step), strict=True)
        for source, (count, first, after) in enumerate(spans):
            own_passes, places = np.divmod(np.arange(first, after), count)
            for number in np.unique(own_passes):
                key = int(hashed(self.seed, source, number)[0] >> np.uint64(1))
                examples.append(
                    sum(self.counts[:source]) + permuted(places[own_passes == number], count, key)
                )
            passes.append(own_passes)
        return np.concatenate(examples), np.concatenate(passes)
