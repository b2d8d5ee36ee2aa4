"""Chooses each step's shape. Every host makes the same choice from the same examples."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainer.data.batching.packing import ROW_STREAMS, Placement, Shape, pack
from trainer.data.cache import TokenCache
from trainer.data.examples import Examples

# "exact" suits a runtime that needs no compilation, "few" suits XLA, and "one" a TPU.
Shapes = Literal["exact", "few", "one"]
Widths = dict[str, int]


def _ceiling(total: int, size: int) -> int:
    return -(-total // size)


def _longest(examples: Examples) -> Widths:
    lengths = examples.lengths
    return {stream: max(1, int(lengths[stream].max())) for stream in ROW_STREAMS if stream in lengths}


def _aligned(length: int) -> int:
    """Matrix units want multiples of 8."""
    return 8 * _ceiling(length, 8)


def _coarse(length: int) -> int:
    """At most eight widths a doubling: oneDNN keeps megabytes of attention kernels for each shape."""
    step = 2 ** max(2, length.bit_length() - 4)
    return step * _ceiling(length, step)


def _packing_width(mean_length: float) -> int:
    """A row fills well only if it holds several examples, but attention costs more the wider it is."""
    return int(np.clip(4 * mean_length, 64, 256))


def widest(cache: TokenCache, packed: bool, max_length: int) -> Widths:
    """Row widths that hold any of the cache's examples."""
    widths = {}
    for name, sizes in cache.streams.items():
        least = min(_packing_width(sizes["total"] / cache.layout["count"]), max_length) if packed else 1
        widths[name] = _aligned(max(least, sizes["longest"]))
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
    most_picks: Callable[[int, int], int]  # of a micro-batch's labelled positions and examples


class Layout:
    """Lays steps out in shapes that are chosen once, from a sample of them."""

    def __init__(self, limits: Limits, sample: Sequence[Examples]) -> None:
        self.limits = limits
        self.least = dict.fromkeys(limits.widest, 1)
        for stream in limits.widest if limits.packed else ():
            mean = np.concatenate([examples.lengths[stream] for examples in sample]).mean()
            self.least[stream] = min(_packing_width(mean), limits.widest[stream])
        self.menu: list[tuple[Widths, list[int]]] = []  # row widths, and the row counts compiled for them
        if limits.shapes != "exact":
            self._choose_menu(sample)

    def _choose_menu(self, sample: Sequence[Examples]) -> None:
        limits = self.limits
        few = limits.shapes == "few"
        shares = ([0.9] if limits.packed else [0.5, 0.9]) if few else []
        options: list[Widths] = []
        for share in [*shares, None]:
            widths = dict(limits.widest)
            for stream in widths if share else ():
                longest = [_longest(examples)[stream] for examples in sample]
                widths[stream] = _aligned(max(self.least[stream], *_quantiles(longest, [share or 1])))
            if widths not in options:
                options.append(widths)
        for widths in options:
            fitting = [examples for examples in sample if self._fits(examples, widths)]
            needs = [
                self._split(self._rows(examples, widths), limits.micro_batch_size)[1] for examples in fitting
            ]
            usual = few and limits.packed and widths is options[0]
            counts = _quantiles(needs or [1], [0.5, 0.85, 1] if usual else [1])
            self.menu.append((widths, sorted(set(counts))))
        if few and limits.packed:
            self._add_spare_rows()

    def _add_spare_rows(self) -> None:
        """Some later step outgrows the sample. Splitting it would cost two passes and two more programs."""
        widths, counts = self.menu[-1]
        spare = min(counts[-1] + _ceiling(counts[-1], 4), self.limits.micro_batch_size)
        kept = counts if len(self.menu) == 1 else []
        self.menu[-1] = (widths, sorted({*kept, spare}))

    @staticmethod
    def _fits(examples: Examples, widths: Widths) -> bool:
        return all(length <= widths[stream] for stream, length in _longest(examples).items())

    def _rows(self, examples: Examples, widths: Widths) -> np.ndarray:
        return pack(examples, widths) if self.limits.packed else np.arange(len(examples))

    def _rows_a_replica(self, rows: np.ndarray) -> int:
        return _ceiling(int(rows.max()) + 1, self.limits.replicas)

    def _split(self, rows: np.ndarray, most: int) -> tuple[int, int]:
        """The fewest micro-batches a replica, and the rows of each when they are even."""
        share = self._rows_a_replica(rows)
        count = _ceiling(share, most)
        return count, _ceiling(share, count)

    def _menu_entry(self, examples: Examples) -> tuple[Widths, list[int], np.ndarray]:
        """The narrowest that needs no accumulation for want of rows, and each example's row in it."""
        for widths, counts in self.menu[:-1]:
            if self._fits(examples, widths):
                rows = self._rows(examples, widths)
                share = self._rows_a_replica(rows)
                if share <= counts[-1] or share > self.limits.micro_batch_size:
                    return widths, counts, rows
        widths, counts = self.menu[-1]
        return widths, counts, self._rows(examples, widths)

    def place(self, examples: Examples) -> Placement:
        limits = self.limits
        if limits.shapes == "exact":
            return Placement(examples, *self._tightest(examples))
        widths, counts, rows = self._menu_entry(examples)
        micro_batches, needed = self._split(rows, counts[-1])
        height = next(count for count in counts if count >= needed)
        if limits.shapes == "one":
            micro_batches = _ceiling(_ceiling(limits.batch_size, limits.replicas), height)
        per_row = widths["tokens"] // max(1, limits.shortest) if limits.packed else 1
        slots = min(limits.batch_size, height * per_row)
        positions = height * widths.get("targets", widths["tokens"])
        picks = min(positions, limits.most_picks(positions, slots))
        return Placement(examples, rows, Shape(limits.replicas, micro_batches, height, widths, slots, picks))

    def _candidate_widths(self, examples: Examples) -> Iterator[Widths]:
        """Widths at which the examples would just fill a whole number of rows on every replica."""
        limits = self.limits
        longest = _longest(examples)

        def holding(wanted: Widths) -> Widths:
            return {
                stream: min(_coarse(max(width, longest[stream])), limits.widest[stream])
                for stream, width in wanted.items()
            }

        yield holding(longest)
        if not limits.packed:
            return
        totals = {stream: int(examples.lengths[stream].sum()) for stream in longest}
        fewest = _ceiling(totals["tokens"], max(longest["tokens"], self.least["tokens"]) * limits.replicas)
        for height, slack in itertools.product({max(1, fewest - 1), fewest, fewest + 1}, (0, 3)):
            rows = height * limits.replicas
            yield holding({stream: _ceiling(total, rows) + slack for stream, total in totals.items()})

    def _tightest(self, examples: Examples) -> tuple[np.ndarray, Shape]:
        limits = self.limits
        options = {}
        for widths in self._candidate_widths(examples):
            rows = self._rows(examples, widths)
            count, height = self._split(rows, limits.micro_batch_size)
            shape = Shape(limits.replicas, count, height, widths, None if limits.packed else height)
            options[count * height * sum(widths.values()), widths["tokens"]] = (rows, shape)
        return options[min(options)]


def real_tokens(examples: Examples) -> int:
    return sum(int(examples.lengths[stream].sum()) for stream in ROW_STREAMS if stream in examples.lengths)


def computed_tokens(placement: Placement) -> int:
    shape = placement.shape
    return shape.replicas * placement.used_micro_batches * shape.rows * sum(shape.widths.values())
