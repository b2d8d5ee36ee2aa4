"""The geometry of a line chart; chart.jinja draws it."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from trainer.reports.rendering import brief, is_finite

# More points than the chart has pixels would only grow the file.
_MOST_POINTS = 600
_MOST_DOTS = 40
_SMOOTH_FROM = 100
_LARGEST = 1e300  # Differences between larger values overflow.


@dataclass(frozen=True)
class Series:
    name: str
    x: np.ndarray
    y: np.ndarray
    colour: int = 0
    faint: bool = False
    stepped: bool = False


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` (logarithms, given a base) onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    ticks: list[float]
    base: int | None = None

    def place(self, values: np.ndarray | float) -> np.ndarray:
        scaled = np.log(values) / math.log(self.base) if self.base else np.asarray(values)
        share = (scaled - self.low) / (self.high - self.low)
        return np.round(self.start + share * (self.end - self.start), 1)

    def labels(self) -> list[tuple[float, str]]:
        return [(float(self.place(tick)), self._label(tick)) for tick in self.ticks]

    def _label(self, tick: float) -> str:
        if self.base == 10:
            return f"1e{round(math.log10(tick))}"
        if self.base and tick >= 1e7:
            return f"{self.base}^{round(math.log(tick, self.base))}"
        return brief(tick)


@dataclass(frozen=True)
class Line:
    series: Series
    path: str
    dots: list[tuple[float, float, float, float]]  # Pixels, then the values there.


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    width: int
    height: int
    x: Axis
    y: Axis
    lines: list[Line]


def logged_series(metrics: list[dict]) -> dict[str, Series]:
    """Each logged name's finite values by step."""
    points = defaultdict(list)
    for line in metrics:
        for name, value in line.items():
            if name != "step" and is_finite(value):
                points[name].append((line["step"], value))
    return {name: Series(name, *np.array(pairs, dtype=float).T) for name, pairs in points.items()}


def with_trend(series: Series) -> list[Series]:
    """A noisy line drawn faintly under its running mean."""
    if len(series.y) < _SMOOTH_FROM:
        return [series]
    sums = np.concatenate([[0], np.cumsum(series.y)])
    index = np.arange(len(series.y))
    # The window narrows at the start, where a loss falls fastest and a wide one would flatten it.
    reach = np.minimum(index, len(index) // 50)
    first = index - reach
    last = np.minimum(index + reach + 1, len(index))
    mean = (sums[last] - sums[first]) / (last - first)
    return [replace(series, faint=True), replace(series, name=f"{series.name} (smoothed)", y=mean)]


def line_chart(
    title: str,
    series: list[Series],
    *,
    x_range: tuple[float, float],
    x_label: str = "step",
    x_base: int | None = None,
    y_base: int | None = None,
    from_zero: bool = False,
    size: tuple[int, int] = (520, 240),
) -> Chart:
    width, height = size
    values = np.concatenate([np.zeros(int(from_zero)), *(one.y for one in series)])
    values = np.clip(values, -_LARGEST, _LARGEST) if values.size else np.ones(1)
    left = 72
    right = width - 34
    top = 12
    bottom = height - 40
    x = _log_axis(*x_range, left, right, x_base) if x_base else _step_axis(*x_range, left, right)
    extent = float(values.min()), float(values.max()), bottom, top
    y = _log_axis(*extent, y_base) if y_base else _linear_axis(*extent)
    return Chart(title, x_label, width, height, x, y, [_line(one, x, y) for one in series])


def _round_step(span: float) -> float:
    """The gap of 1, 2 or 5 times a power of ten that cuts `span` into at most six parts."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * 6.001 >= span)


def _step_axis(low: float, high: float, start: float, end: float) -> Axis:
    high = max(high, low + 1)
    gap = max(1, round(_round_step(high - low)))
    ticks = [float(tick) for tick in range(math.ceil(low / gap) * gap, math.floor(high) + 1, gap)]
    return Axis(low, high, start, end, ticks)


def _linear_axis(low: float, high: float, start: float, end: float) -> Axis:
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(low) > 1e-30 else (0, 1)
    gap = _round_step(high - low)
    ticks = [index * gap for index in range(math.floor(low / gap + 1e-6), math.ceil(high / gap - 1e-6) + 1)]
    return Axis(ticks[0], ticks[-1], start, end, ticks)


def _log_axis(low: float, high: float, start: float, end: float, base: int) -> Axis:
    first = math.floor(math.log(low, base) + 1e-6)
    last = math.ceil(math.log(high, base) - 1e-6)
    if first == last:
        first = first - 1
        last = last + 1
    powers = range(first, last + 1, math.ceil((last - first) / 9))
    return Axis(first, last, start, end, [float(base) ** power for power in powers], base)


def _line(series: Series, x_axis: Axis, y_axis: Axis) -> Line:
    kept = _extremes(series.y)
    x = series.x[kept]
    y = np.clip(series.y[kept], -_LARGEST, _LARGEST)
    points = list(zip(x_axis.place(x).tolist(), y_axis.place(y).tolist(), x, y, strict=True))
    move = "H{:g}V{:g}" if series.stepped else "L{:g} {:g}"
    path = "".join((move if index else "M{:g} {:g}").format(*point) for index, point in enumerate(points))
    return Line(series, path, points if len(points) <= _MOST_DOTS else [])


def _extremes(values: np.ndarray) -> list[int]:
    """Indices of the ends and of each stretch's lowest and highest value, so thinning hides no spike."""
    if len(values) <= _MOST_POINTS:
        return list(range(len(values)))
    kept = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), _MOST_POINTS // 2):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return sorted(kept)
