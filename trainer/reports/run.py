"""report.html: what happened in a run, in one file that needs nothing else."""

from dataclasses import replace

import numpy as np

from trainer.reports.charts import Chart, line_chart, logged_series, with_trend
from trainer.reports.confusion import heatmap
from trainer.reports.rendering import flat_scores, render

_MOST_CLASS_ROWS = 100
_MOST_MISTAKES = 100


def run_report(
    *,
    title: str,
    summary: dict[str, str],
    metrics: list[dict],
    scores: dict | None,
    mistakes: list[dict],
    config_text: str,
) -> str:
    """`metrics` are the lines of metrics.jsonl, `scores` is eval.json, and `mistakes` come worst first."""
    confusion = (scores or {}).get("confusion")
    per_class = (scores or {}).get("per_class") or {}
    return render(
        "report.jinja",
        title=title,
        summary=summary,
        scores=flat_scores(scores),
        charts=_charts(metrics),
        classes=len(per_class),
        weakest=sorted(per_class.items(), key=_weakness)[:_MOST_CLASS_ROWS],
        heatmap=heatmap(confusion["labels"], confusion["counts"])
        if confusion and confusion["labels"]
        else None,
        mistakes=mistakes[:_MOST_MISTAKES],
        config_text=config_text,
    )


def _weakness(entry: tuple[str, dict]) -> tuple[bool, float]:
    # A class without examples scores zero, but says nothing about the model.
    return not entry[1].get("support"), entry[1].get("f1") or 0


def _charts(metrics: list[dict]) -> list[Chart]:
    columns = logged_series(metrics)
    steps = 0, max((line["step"] for line in metrics), default=1)
    charts = []

    def add(title: str, names: list[str], *, noisy: bool = False, from_zero: bool = True) -> None:
        series = []
        for colour, name in enumerate(name for name in names if name in columns):
            one = replace(columns[name], colour=colour)
            series += with_trend(one) if noisy and not name.startswith("eval_") else [one]
        if series:
            charts.append(line_chart(title, series, x_range=steps, from_zero=from_zero))

    terms = [name for name in columns if name.endswith("_loss") and name != "eval_loss"]
    add("Loss", ["loss", "eval_loss", *terms], noisy=True, from_zero=False)

    add("Reward margin", ["reward_margin"], noisy=True, from_zero=False)
    add("Reward accuracy", ["reward_accuracy"], noisy=True, from_zero=False)

    # Shares have a common scale; perplexity, BLEU and the like each need their own.
    evals = [
        name for name in columns if name.startswith("eval_") and not name.endswith(("_loss", "_examples"))
    ]
    shares = [name for name in evals if np.abs(columns[name].y).max() <= 1]
    add("Evaluation scores", shares, from_zero=False)
    for name in evals:
        if name not in shares:
            add(f"Evaluation {name.removeprefix('eval_')}", [name], from_zero=False)

    add("Learning rate", ["learning_rate"])
    add("Speed", ["tokens_per_second"], noisy=True)
    add("Gradient norm", ["grad_norm"], noisy=True)
    if "loss_scale" in columns and columns["loss_scale"].y.min() > 0:
        scale = replace(columns["loss_scale"], stepped=True)
        charts.append(line_chart("Loss scale", [scale], x_range=steps, y_base=2))
    return charts
