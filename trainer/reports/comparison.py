"""compare.html: several runs side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainer.reports.charts import Chart, chart_by_step, logged_series, with_trend
from trainer.reports.rendering import MAX_CLASS_ROWS, flat_scores, format_number, render

SIGNATURE = '<meta name="generator" content="tf-trainer compare">'
_ALWAYS_DIFFERENT = ("Run.output_dir",)
_ABSENT = "-"
_TITLES = {"learning_rate": "Learning rate", "grad_norm": "Gradient norm", "tokens_per_second": "Speed"}

Table = dict[str, list[str]]  # Maps a row's heading to its cells, one for each run.


@dataclass(frozen=True)
class RunRecord:
    name: str
    state: str
    step: int | None
    scores: dict[str, Any]
    settings: dict[str, str]
    lines: list[dict[str, Any]]  # The lines of metrics.jsonl.
    # These are digests of the data's content, or None if the run recorded none.
    training_data: str | None = None
    evaluation_data: str | None = None


def _join_columns(columns: Sequence[dict[str, str]]) -> Table:
    headings = dict.fromkeys(heading for column in columns for heading in column)
    return {heading: [column.get(heading, _ABSENT) for column in columns] for heading in headings}


def score_table(runs: Sequence[RunRecord]) -> Table:
    return _join_columns(
        [
            {"state": run.state, "step": format_number(run.step)}
            | {name: format_number(value) for name, value in flat_scores(run.scores).items()}
            for run in runs
        ]
    )


def differing_settings(runs: Sequence[RunRecord]) -> Table:
    rows = _join_columns([run.settings for run in runs]).items()
    return {name: cells for name, cells in rows if len(set(cells)) > 1 and name not in _ALWAYS_DIFFERENT}


def _data_differs(digests: Sequence[str | None], settings: Sequence[Any]) -> bool:
    """Files may move or be edited, so their names are compared only if a run has no digest."""
    known = set(filter(None, digests))
    return len(known) > 1 or (not all(digests) and len(set(settings)) > 1)


def describe_data_differences(runs: Sequence[RunRecord]) -> list[str]:
    trained = [run for run in runs if run.training_data]
    scored = [run for run in runs if run.scores]
    evaluated_on = [
        (*map(run.settings.get, ("Data.eval", "Data.eval_share")), run.scores.get("examples"))
        for run in scored
    ]
    warnings = []
    if len({run.training_data for run in trained}) > 1:
        warnings.append("The training data differs between these runs.")
    if _data_differs([run.evaluation_data for run in scored], evaluated_on):
        warnings.append(
            "The evaluation data differs between these runs, so their scores are not of the same rows."
        )
    return warnings


def _class_table(runs: Sequence[RunRecord]) -> Table:
    classes = [run.scores.get("per_class") or {} for run in runs]
    return _join_columns(
        [{label: format_number(row.get("f1")) for label, row in each.items()} for each in classes]
    )


def _build_charts(runs: Sequence[RunRecord]) -> list[Chart]:
    logged = [logged_series(run.lines) for run in runs]
    last_step = max((line["step"] for run in runs for line in run.lines), default=1)
    evaluated = [
        name for each in logged for name in each if name.startswith("eval_") and name != "eval_examples"
    ]
    titles = {"loss": "Training loss"} | {
        name: f"Evaluation {name.removeprefix('eval_')}" for name in evaluated
    }
    charts = []
    for name, title in (titles | _TITLES).items():
        series = []
        for colour, (run, columns) in enumerate(zip(runs, logged, strict=True)):
            if name in columns:
                series += with_trend(replace(columns[name], name=run.name, colour=colour))
        if series:
            charts.append(chart_by_step(title, series, last_step, from_zero=name in _TITLES))
    return charts


def comparison_page(runs: Sequence[RunRecord]) -> str:
    classes = _class_table(runs)
    return render(
        "comparison.jinja",
        names=[run.name for run in runs],
        warnings=describe_data_differences(runs),
        scores=score_table(runs),
        settings=differing_settings(runs),
        charts=_build_charts(runs),
        classes=dict(list(classes.items())[:MAX_CLASS_ROWS]),
        class_count=len(classes),
    )
