"""Shuffling and other random draws on the host. They are stateless, so a run resumes at any step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np


def hashed(*counters: int | np.ndarray) -> np.ndarray:
    """64 random bits for each combination of counters (SplitMix64). The same on every machine."""
    bits = np.zeros(1, np.uint64)
    for counter in counters:
        steps = np.atleast_1d(counter).astype(np.uint64) + np.uint64(1)
        bits = bits + steps * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
    return bits


def uniform(*counters: int | np.ndarray) -> np.ndarray:
    return (hashed(*counters) >> np.uint64(11)) / 2.0**53


def permute(indices: np.ndarray, count: int, *seeds: int) -> np.ndarray:
    """The values of a random permutation of `range(count)` at `indices`, without building all of it."""
    key = int(hashed(*seeds)[0] >> np.uint64(1))
    half = max(((count - 1).bit_length() + 1) // 2, 2)
    shift = np.uint64(half)
    low = np.uint64(2**half - 1)
    round_keys = hashed(key, np.arange(6))
    values = indices.astype(np.uint64)
    pending = np.arange(len(indices))
    # A Feistel network permutes a range whose size is a power of four. Values beyond `count` are permuted
    # again until they fall inside (cycle walking).
    while len(pending):
        left = values[pending] >> shift
        right = values[pending] & low
        for round_key in round_keys:
            left, right = right, left ^ (hashed(right + round_key) & low)
        values[pending] = (left << shift) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


_WINDOW = 4096  # indices permuted at once, since NumPy's overhead would dominate a small batch


@dataclass
class Epochs:
    """Counts steps in epochs. An epoch draws `count` examples."""

    count: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.count // self.batch_size)

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch


class Order(Epochs):
    """Shuffles all examples anew in each epoch, and cuts them into steps. The last step may be short."""

    _window: tuple[tuple[int, int], np.ndarray] | None = None  # the last one computed, by epoch and number

    def examples(self, step: int) -> np.ndarray:
        """The examples of `step`, counted from 1."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        size = self.batch_size * max(1, _WINDOW // self.batch_size)
        number, offset = divmod(batch * self.batch_size, size)
        window = self._window
        if window is None or window[0] != (epoch, number):
            indices = np.arange(number * size, min((number + 1) * size, self.count))
            window = self._window = ((epoch, number), permute(indices, self.count, self.seed, epoch))
        return window[1][offset : offset + self.batch_size]


class MixedOrder(Epochs):
    """Weighted sampling from several sources (Data.mixture).

    The sources' examples are numbered end to end. Each source is reshuffled whenever it runs out.
    """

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
                shuffled = permute(indices[source_passes == number], count, self.seed, source, number)
                examples.append(sum(self.counts[:source]) + shuffled)
            passes.append(source_passes)
        return np.concatenate(examples), np.concatenate(passes)


def held_out(groups: np.ndarray, strata: np.ndarray, share: float) -> np.ndarray:
    """A stratified split: marks `share` of each stratum, and keeps each group on one side.

    It takes no seed, so every run holds out the same rows. A stratum with one group stays in training.
    """
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    strata = strata[firsts]
    ranked = np.lexsort((hashed(np.arange(len(firsts))), strata))
    # Systematic sampling along the ranking rounds each stratum's share without biasing the total.
    is_sampled = np.diff(np.floor(np.arange(len(ranked) + 1) * share + 0.5)) > 0
    alone = np.bincount(strata - strata.min())[strata - strata.min()] == 1
    chosen = np.zeros(len(ranked), bool)
    chosen[ranked[is_sampled]] = True
    return (chosen & ~alone)[group_of]
