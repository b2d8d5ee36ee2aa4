"""The plot of a learning-rate range test."""

import numpy as np

from trainer.reports.charts import Series, line_chart
from trainer.reports.rendering import brief, is_finite, render


def rate_report(rates: list[float], losses: list[float], suggested: float) -> str:
    """A standalone SVG of loss against learning rate, with the suggested rate marked."""
    points = [(rate, loss) for rate, loss in zip(rates, losses, strict=True) if rate > 0 and is_finite(loss)]
    x, y = np.array(points, dtype=float).reshape(-1, 2).T
    # The test ends when the loss explodes, which would flatten the part that matters.
    ceiling = 2 * y[: y.argmin() + 1].max() if y.size and y.min() >= 0 and y[0] > 0 else np.inf
    shown = [suggested, *x]
    chart = line_chart(
        "Loss by learning rate",
        [Series("loss", x, np.minimum(y, ceiling))],
        x_range=(min(shown), max(shown)),
        x_label="learning rate",
        x_base=10,
        size=(720, 380),
    )
    return render(
        "rates.jinja",
        chart=chart,
        mark=float(chart.x.place(suggested)),
        suggested=brief(float(f"{suggested:.3g}")),
        ceiling=ceiling if (y > ceiling).any() else None,
    )
