"""report.html: what happened in a run, in one file that needs nothing else."""

from dataclasses import replace

import numpy as np

from trainer.reports.charts import Chart, LogScale, StepScale, chart_by_step, logged_series, with_trend
from trainer.reports.confusion import build_heatmap
from trainer.reports.rendering import MAX_CLASS_ROWS, flat_scores, render

_MAX_MISTAKES = 100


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
    confusion = (scores or {}).get("confusion") or {}
    per_class = (scores or {}).get("per_class") or {}
    return render(
        "report.jinja",
        title=title,
        summary=summary,
        scores=flat_scores(scores),
        charts=_build_charts(metrics),
        classes=len(per_class),
        weakest=sorted(per_class.items(), key=_weakest_first)[:MAX_CLASS_ROWS],
        heatmap=build_heatmap(confusion["labels"], confusion["counts"]) if confusion.get("labels") else None,
        mistakes=mistakes[:_MAX_MISTAKES],
        config_text=config_text,
    )


def _weakest_first(entry: tuple[str, dict]) -> tuple[bool, float]:
    # A class without examples scores zero, which says nothing about the model, so it goes last.
    return not entry[1].get("support"), entry[1].get("f1") or 0


def _build_charts(metrics: list[dict]) -> list[Chart]:
    columns = logged_series(metrics)
    last_step = max((line["step"] for line in metrics), default=1)
    charts = []

    def add_chart(title: str, names: list[str], *, noisy: bool = False, from_zero: bool = True) -> None:
        series = []
        for colour, name in enumerate(name for name in names if name in columns):
            one = replace(columns[name], colour=colour)
            series += with_trend(one) if noisy and not name.startswith("eval_") else [one]
        if series:
            charts.append(chart_by_step(title, series, last_step, from_zero))

    terms = [name for name in columns if name.endswith("_loss") and name != "eval_loss"]
    add_chart("Loss", ["loss", "eval_loss", *terms], noisy=True, from_zero=False)

    add_chart("Reward margin", ["reward_margin"], noisy=True, from_zero=False)
    add_chart("Reward accuracy", ["reward_accuracy"], noisy=True, from_zero=False)

    # Scores between 0 and 1 share one chart. Perplexity, BLEU and the like each need their own scale.
    evals = [
        name for name in columns if name.startswith("eval_") and not name.endswith(("_loss", "_examples"))
    ]
    fractions = [name for name in evals if np.abs(columns[name].y).max() <= 1]
    add_chart("Evaluation scores", fractions, from_zero=False)
    for name in evals:
        if name not in fractions:
            add_chart(f"Evaluation {name.removeprefix('eval_')}", [name], from_zero=False)

    add_chart("Learning rate", ["learning_rate"])
    add_chart("Speed", ["tokens_per_second"], noisy=True)
    add_chart("Gradient norm", ["grad_norm"], noisy=True)
    if "loss_scale" in columns and columns["loss_scale"].y.min() > 0:
        scale = replace(columns["loss_scale"], stepped=True)
        charts.append(Chart("Loss scale", [scale], StepScale([0, last_step]), LogScale(scale.y, base=2)))
    return charts
