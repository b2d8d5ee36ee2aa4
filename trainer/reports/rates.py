"""The plot of a learning-rate range test."""

import numpy as np

from trainer.reports.charts import Chart, LinearScale, LogScale, Series
from trainer.reports.rendering import format_round_number, is_finite, render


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
