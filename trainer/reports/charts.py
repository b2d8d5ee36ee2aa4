"""Line charts, which leather draws as SVG and chart.jinja puts on a page.

matplotlib would slow the start of every job, because Keras imports pyplot whenever it is installed.
"""

import decimal
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from xml.etree import ElementTree

import leather
import numpy as np
from leather import theme

from trainer.reports.rendering import format_round_number, is_finite, render

_MAX_POINTS = 600  # More points than the chart has pixels would only grow the file.
_SMOOTH_FROM = 100
_LARGEST = 1e300  # Differences between larger values overflow.

# Charts take their font and text colour from the page, so that they follow its light or dark theme.
theme.label_color = theme.axis_title_color = "currentColor"
theme.tick_color = theme.zero_color = "#80889838"
theme.tick_font_family = theme.axis_title_font_family = "inherit"
theme.tick_font_size = theme.axis_title_font_size = 12
theme.axis_title_gap = 2


@dataclass(frozen=True)
class Series:
    name: str
    x: np.ndarray
    y: np.ndarray
    colour: int = 0
    faint: bool = False
    stepped: bool = False

    def points(self) -> list[tuple[float, float]]:
        kept = _downsample(self.y)
        y = np.clip(self.y[kept], -_LARGEST, _LARGEST)
        return list(zip(self.x[kept].tolist(), y.tolist(), strict=True))


class LinearScale(leather.Linear):
    def __init__(self, values: np.ndarray | list[float]) -> None:
        low, high = np.clip([np.min(values), np.max(values)], -_LARGEST, _LARGEST)
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
            low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(low) > 1e-30 else (0, 1)
        # leather finds ticks in decimal arithmetic, where a diverged loss needs more than the usual digits.
        with decimal.localcontext(prec=320):
            super().__init__(decimal.Decimal(f"{low:.8g}"), decimal.Decimal(f"{high:.8g}"))

    def project(self, value: float, start: float, end: float) -> float:
        return round(float(super().project(value, start, end)), 1)

    def format_tick(self, value: float, *_: int) -> str:
        return format_round_number(float(value))


class StepScale(LinearScale):
    def ticks(self) -> list[float]:
        return [tick for tick in super().ticks() if tick == int(tick)]


class LogScale(leather.Scale):
    def __init__(self, values: np.ndarray | list[float], base: int) -> None:
        self.base = base
        self.first = math.floor(math.log(min(values), base) + 1e-6)
        self.last = math.ceil(math.log(max(values), base) - 1e-6)
        if self.first == self.last:
            self.first -= 1
            self.last += 1

    def project(self, value: float, start: float, end: float) -> float:
        share = (math.log(value, self.base) - self.first) / (self.last - self.first)
        return round(start + share * (end - start), 1)

    def ticks(self) -> list[float]:
        powers = range(self.first, self.last + 1, math.ceil((self.last - self.first) / 9))
        return [float(self.base) ** power for power in powers]

    def format_tick(self, value: float, *_: int) -> str:
        power = round(math.log(value, self.base))
        if self.base == 10:
            return f"1e{power}"
        return f"{self.base}^{power}" if value >= 1e7 else format_round_number(value)


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    x: leather.Scale
    y: leather.Scale
    x_label: str = "step"
    width: int = 414  # The size is that of the plot, without the labels around it.
    height: int = 188

    def draw_axes(self) -> str:
        x_axis = leather.Axis(name=self.x_label).to_svg(self.width, self.height, self.x, "bottom")
        y_axis = leather.Axis().to_svg(self.width, self.height, self.y, "left")
        return ElementTree.tostring(x_axis, "unicode") + ElementTree.tostring(y_axis, "unicode")

    def draw_line(self, series: Series, colour: str) -> str:
        points = np.array(series.points())
        if series.stepped:  # Each value holds until the next one is logged.
            points = np.column_stack([points[:, 0].repeat(2)[1:], points[:, 1].repeat(2)[:-1]])
        line = leather.Line(colour, width=1 if series.faint else 1.8)
        drawn = line.to_svg(self.width, self.height, self.x, self.y, leather.Series(points.tolist()), None)
        return ElementTree.tostring(drawn, "unicode")


def logged_series(metrics: list[dict]) -> dict[str, Series]:
    """Returns a series for each name in metrics.jsonl, with its finite values by step."""
    points = defaultdict(list)
    for line in metrics:
        for name, value in line.items():
            if name != "step" and is_finite(value):
                points[name].append((line["step"], value))
    return {name: Series(name, *np.array(pairs, dtype=float).T) for name, pairs in points.items()}


def with_trend(series: Series) -> list[Series]:
    """Returns a long series as a faint line under its moving average, and a short one unchanged."""
    if len(series.y) < _SMOOTH_FROM:
        return [series]
    sums = np.concatenate([[0], np.cumsum(series.y)])
    index = np.arange(len(series.y))
    # The window narrows at the start, where a loss falls fastest and a wide one would flatten it.
    radius = np.minimum(index, len(index) // 50)
    first = index - radius
    last = np.minimum(index + radius + 1, len(index))
    mean = (sums[last] - sums[first]) / (last - first)
    return [replace(series, faint=True), replace(series, name=f"{series.name} (smoothed)", y=mean)]


def chart_by_step(title: str, series: list[Series], last_step: int, from_zero: bool) -> Chart:
    values = np.concatenate([np.zeros(int(from_zero)), *(one.y for one in series)])
    return Chart(title, series, StepScale([0, last_step]), LinearScale(values))


def _downsample(values: np.ndarray) -> list[int]:
    """Min-max downsampling: the indices of each bucket's extremes and of both ends, so no spike is lost."""
    if len(values) <= _MAX_POINTS:
        return list(range(len(values)))
    kept = {0, len(values) - 1}
    for bucket in np.array_split(np.arange(len(values)), _MAX_POINTS // 2):
        kept |= {bucket[values[bucket].argmin()], bucket[values[bucket].argmax()]}
    return sorted(kept)


def rate_report(rates: list[float], losses: list[float], suggested: float) -> str:
    """A standalone SVG of loss against learning rate, with the suggested rate marked."""
    points = [(rate, loss) for rate, loss in zip(rates, losses, strict=True) if rate > 0 and is_finite(loss)]
    x, y = np.array(points, dtype=float).reshape(-1, 2).T
    # The test ends when the loss explodes. Without a cap, those last values would flatten the whole curve.
    ceiling = 2 * y[: y.argmin() + 1].max() if y.size and y.min() >= 0 and y[0] > 0 else np.inf
    capped = np.minimum(y, ceiling)
    chart = Chart(
        "Loss by learning rate",
        [Series("loss", x, capped)] if points else [],
        x=LogScale([suggested, *x], base=10),
        y=LinearScale(capped if points else [1]),
        x_label="learning rate",
        width=614,
        height=328,
    )
    return render(
        "rates.jinja",
        chart=chart,
        mark=chart.x.project(suggested, 0, chart.width),
        suggested=format_round_number(float(f"{suggested:.3g}")),
        ceiling=ceiling if (y > ceiling).any() else None,
    )
