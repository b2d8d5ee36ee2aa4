"""Chooses the padded shape of each step's arrays (length bucketing).

XLA compiles a program for each shape, so a few buckets are chosen from a sample of steps. The choice depends
only on the examples, so all hosts agree without communicating.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainer.data.batching.packing import ROW_STREAMS, Placement, Shape, pack
from trainer.data.cache import TokenCache
from trainer.data.examples import Examples

# "exact" pads least, for a runtime that compiles nothing. "few" uses buckets, for XLA. "one" is for TPUs.
Shapes = Literal["exact", "few", "one"]
Widths = dict[str, int]


def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def _longest_lengths(examples: Examples) -> Widths:
    lengths = examples.lengths
    return {stream: max(1, int(lengths[stream].max())) for stream in ROW_STREAMS if stream in lengths}


def pad_to_8(length: int) -> int:
    """Tensor cores are fastest on multiples of 8."""
    return 8 * _ceil_div(length, 8)


def _pad_coarsely(length: int) -> int:
    """Allows eight widths for each power of two, since oneDNN caches megabytes of kernels per shape."""
    step = 2 ** max(2, length.bit_length() - 4)
    return step * _ceil_div(length, step)


def _packing_width(mean_length: float) -> int:
    """A row fills well only if it holds several examples, but attention costs more the wider it is."""
    return int(np.clip(4 * mean_length, 64, 256))


def widest(cache: TokenCache, packed: bool, max_length: int) -> Widths:
    """For each stream, a row width that fits the cache's longest example."""
    widths = {}
    for name, sizes in cache.streams.items():
        minimum = min(_packing_width(sizes["total"] / cache.layout["count"]), max_length) if packed else 1
        widths[name] = pad_to_8(max(minimum, sizes["longest"]))
    return {name: widths[name] for name in ROW_STREAMS if name in widths}


def _quantiles(values: Sequence[int], shares: Iterable[float]) -> list[int]:
    return [int(np.quantile(values, share, method="higher")) for share in shares]


@dataclass(frozen=True)
class Limits:
    batch_size: int
    replicas: int
    micro_batch_size: int
    packed: bool
    shapes: Shapes
    widest: Widths
    shortest: int
    max_label_positions: Callable[[int, int], int]  # a bound, given a micro-batch's tokens and examples


class Layout:
    """Packs each step into one of a few shapes, which are chosen once from a sample of steps."""

    def __init__(self, limits: Limits, sample: Sequence[Examples]) -> None:
        self.limits = limits
        self.min_widths = dict.fromkeys(limits.widest, 1)
        for stream in limits.widest if limits.packed else ():
            mean = np.concatenate([examples.lengths[stream] for examples in sample]).mean()
            self.min_widths[stream] = min(_packing_width(mean), limits.widest[stream])
        self.buckets: list[tuple[Widths, list[int]]] = []  # row widths, and the row counts compiled for them
        if limits.shapes != "exact":
            self._choose_buckets(sample)

    def _choose_buckets(self, sample: Sequence[Examples]) -> None:
        limits = self.limits
        few = limits.shapes == "few"
        shares = ([0.9] if limits.packed else [0.5, 0.9]) if few else []
        options: list[Widths] = []
        for share in [*shares, None]:
            widths = dict(limits.widest)
            for stream in widths if share else ():
                longest = [_longest_lengths(examples)[stream] for examples in sample]
                widths[stream] = pad_to_8(max(self.min_widths[stream], *_quantiles(longest, [share or 1])))
            if widths not in options:
                options.append(widths)
        for widths in options:
            fitting = [examples for examples in sample if self._fits(examples, widths)]
            needs = [
                self._divide_rows(self._assign_rows(examples, widths), limits.micro_batch_size)[1]
                for examples in fitting
            ]
            usual = few and limits.packed and widths is options[0]
            counts = _quantiles(needs or [1], [0.5, 0.85, 1] if usual else [1])
            self.buckets.append((widths, sorted(set(counts))))
        if few and limits.packed:
            self._add_spare_rows()

    def _add_spare_rows(self) -> None:
        """Leaves headroom, since a later step that outgrew the sample would need two more programs."""
        widths, counts = self.buckets[-1]
        spare = min(counts[-1] + _ceil_div(counts[-1], 4), self.limits.micro_batch_size)
        kept = counts if len(self.buckets) == 1 else []
        self.buckets[-1] = (widths, sorted({*kept, spare}))

    @staticmethod
    def _fits(examples: Examples, widths: Widths) -> bool:
        return all(length <= widths[stream] for stream, length in _longest_lengths(examples).items())

    def _assign_rows(self, examples: Examples, widths: Widths) -> np.ndarray:
        return pack(examples, widths) if self.limits.packed else np.arange(len(examples))

    def _rows_per_replica(self, rows: np.ndarray) -> int:
        return _ceil_div(int(rows.max()) + 1, self.limits.replicas)

    def _divide_rows(self, rows: np.ndarray, most: int) -> tuple[int, int]:
        """The fewest micro-batches of up to `most` rows that a replica needs, and the rows of each."""
        share = self._rows_per_replica(rows)
        count = _ceil_div(share, most)
        return count, _ceil_div(share, count)

    def _find_bucket(self, examples: Examples) -> tuple[Widths, list[int], np.ndarray]:
        """The narrowest bucket that adds no gradient accumulation, and each example's row in it."""
        for widths, counts in self.buckets[:-1]:
            if self._fits(examples, widths):
                rows = self._assign_rows(examples, widths)
                share = self._rows_per_replica(rows)
                if share <= counts[-1] or share > self.limits.micro_batch_size:
                    return widths, counts, rows
        widths, counts = self.buckets[-1]
        return widths, counts, self._assign_rows(examples, widths)

    def place(self, examples: Examples) -> Placement:
        limits = self.limits
        if limits.shapes == "exact":
            return Placement(examples, *self._find_tightest_shape(examples))
        widths, counts, rows = self._find_bucket(examples)
        micro_batches, needed = self._divide_rows(rows, counts[-1])
        height = next(count for count in counts if count >= needed)
        if limits.shapes == "one":
            micro_batches = _ceil_div(_ceil_div(limits.batch_size, limits.replicas), height)
        per_row = widths["tokens"] // max(1, limits.shortest) if limits.packed else 1
        max_examples = min(limits.batch_size, height * per_row)
        positions = height * widths.get("targets", widths["tokens"])
        max_labels = min(positions, limits.max_label_positions(positions, max_examples))
        shape = Shape(limits.replicas, micro_batches, height, widths, max_examples, max_labels)
        return Placement(examples, rows, shape)

    def _candidate_widths(self, examples: Examples) -> Iterator[Widths]:
        """Widths at which the examples would just fill a whole number of rows on every replica."""
        limits = self.limits
        longest = _longest_lengths(examples)

        def pad_widths(wanted: Widths) -> Widths:
            return {
                stream: min(_pad_coarsely(max(width, longest[stream])), limits.widest[stream])
                for stream, width in wanted.items()
            }

        yield pad_widths(longest)
        if not limits.packed:
            return
        totals = {stream: int(examples.lengths[stream].sum()) for stream in longest}
        narrowest = max(longest["tokens"], self.min_widths["tokens"])
        fewest = _ceil_div(totals["tokens"], narrowest * limits.replicas)
        for height, slack in itertools.product({max(1, fewest - 1), fewest, fewest + 1}, (0, 3)):
            rows = height * limits.replicas
            yield pad_widths({stream: _ceil_div(total, rows) + slack for stream, total in totals.items()})

    def _find_tightest_shape(self, examples: Examples) -> tuple[np.ndarray, Shape]:
        limits = self.limits
        options = {}
        for widths in self._candidate_widths(examples):
            rows = self._assign_rows(examples, widths)
            count, height = self._divide_rows(rows, limits.micro_batch_size)
            shape = Shape(limits.replicas, count, height, widths, None if limits.packed else height)
            options[count * height * sum(widths.values()), widths["tokens"]] = (rows, shape)
        return options[min(options)]


def real_tokens(examples: Examples) -> int:
    return sum(int(examples.lengths[stream].sum()) for stream in ROW_STREAMS if stream in examples.lengths)


def computed_tokens(placement: Placement) -> int:
    shape = placement.shape
    return shape.replicas * placement.used_micro_batches * shape.rows * sum(shape.widths.values())
