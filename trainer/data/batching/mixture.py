"""Weighted sampling from several sources (Data.mixture), as a pure function of the seed and the step."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from trainer.data.batching.order import Epochs, hashed, permute


class MixedOrder(Epochs):
    """The sources' examples are numbered end to end. Each source is reshuffled whenever it runs out."""

    def __init__(self, counts: Sequence[int], weights: Sequence[float], batch_size: int, seed: int) -> None:
        super().__init__(sum(counts), batch_size, seed)
        self.counts = list(counts)
        self._weights = [Fraction(str(weight)) for weight in weights]

    def drawn_by(self, step: int) -> list[int]:
        """How many examples each source has given by the end of that step.

        Each source takes its share of what the earlier ones left. Rounding therefore never lowers a count,
        and the counts always add up to the total.
        """
        left = step * self.batch_size
        counts = []
        for source, weight in enumerate(self._weights):
            counts.append(math.floor(left * weight / sum(self._weights[source:]) + Fraction(1, 2)))
            left -= counts[-1]
        return counts

    def draws(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The example indices of `step`, counted from 1, and for each the epoch of its source."""
        examples = []
        passes = []
        spans = zip(self.counts, self.drawn_by(step - 1), self.drawn_by(step), strict=True)
        for source, (count, first, after) in enumerate(spans):
            source_passes, indices = np.divmod(np.arange(first, after), count)
            for number in np.unique(source_passes):
                key = int(hashed(self.seed, source, number)[0] >> np.uint64(1))
                examples.append(
                    sum(self.counts[:source]) + permute(indices[source_passes == number], count, key)
                )
            passes.append(source_passes)
        return np.concatenate(examples), np.concatenate(passes)
