"""report.html: what happened in a run, in one file that needs nothing else."""

from dataclasses import dataclass, field, replace

import numpy as np

from trainer.reports.charts import Chart, LogScale, StepScale, chart_by_step, logged_series, with_trend
from trainer.reports.rendering import MAX_CLASS_ROWS, flat_scores, render, shorten

_MAX_MISTAKES = 100
_MAX_CLASSES = 80
_CLASSES_WHEN_CUT = 40
_MAX_PAIRS = 10
_LABEL_LENGTH = 40


@dataclass
class RunReport:
    summary: dict[str, str]
    scores: dict = field(default_factory=dict)  # the fields of eval.json
    mistakes: list[dict] = field(default_factory=list)  # the worst first
    samples: list[dict] = field(default_factory=list)  # completions with their rewards
    notes: list[str] = field(default_factory=list)
    lines: list[dict] = field(default_factory=list)  # of metrics.jsonl
    start: dict[str, float] = field(default_factory=dict)  # the scores before step 1
    replies: list[dict] = field(default_factory=list)  # prompt, expected, before and after


def run_report(title: str, report: RunReport, config_text: str) -> str:
    confusion = report.scores.get("confusion") or {}
    per_class = report.scores.get("per_class") or {}
    return render(
        "report.jinja",
        title=title,
        summary=report.summary,
        scores=flat_scores(report.scores),
        start=report.start,
        notes=report.notes,
        replies=report.replies,
        charts=_build_charts(report.lines),
        classes=len(per_class),
        weakest=sorted(per_class.items(), key=_weakest_first)[:MAX_CLASS_ROWS],
        heatmap=build_heatmap(confusion["labels"], confusion["counts"]) if confusion.get("labels") else None,
        mistakes=report.mistakes[:_MAX_MISTAKES],
        samples=report.samples,
        config_text=config_text,
    )


def _weakest_first(entry: tuple[str, dict]) -> tuple[bool, float]:
    # A class without examples scores zero, which says nothing about the model, so it goes last.
    return not entry[1].get("support"), entry[1].get("f1") or 0


def _build_charts(metrics: list[dict]) -> list[Chart]:
    columns = logged_series(metrics)
    last_step = max((line["step"] for line in metrics), default=1)
    charts = []
    drawn: set[str] = set()

    def add_chart(title: str, names: list[str], *, noisy: bool = False, from_zero: bool = True) -> None:
        series = []
        for colour, name in enumerate(name for name in names if name in columns):
            drawn.add(name)
            one = replace(columns[name], colour=colour)
            series += with_trend(one) if noisy and not name.startswith("eval_") else [one]
        if series:
            charts.append(chart_by_step(title, series, last_step, from_zero))

    terms = [name for name in columns if name.endswith("_loss") and name != "eval_loss"]
    add_chart("Loss", ["loss", "eval_loss", *terms], noisy=True, from_zero=False)

    add_chart("Reward", ["reward", "eval_reward"], noisy=True, from_zero=False)
    each_reward = [name for name in columns if name.startswith("rewards/")]
    add_chart("Each reward", each_reward if len(each_reward) > 1 else [], from_zero=False)
    add_chart("Spread of the reward", ["reward_std", "eval_reward_std"], noisy=True)
    add_chart("Completion length", ["completion_length", "eval_completion_length"], noisy=True)
    add_chart("Share of completions that were cut", ["truncated_share", "eval_truncated_share"], noisy=True)
    add_chart("KL divergence from the reference", ["kl"], noisy=True)
    add_chart("Reward margin", ["reward_margin"], noisy=True, from_zero=False)
    add_chart("Reward accuracy", ["reward_accuracy"], noisy=True, from_zero=False)

    # Scores between 0 and 1 share one chart. Perplexity, BLEU and the like each need their own scale.
    evals = [name for name in columns if name.startswith("eval_") and name not in (*drawn, "eval_examples")]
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


@dataclass(frozen=True)
class Cell:
    row: int
    column: int
    expected: str
    predicted: str
    count: int
    share: float  # The count as a fraction of the expected class's examples.


@dataclass(frozen=True)
class Heatmap:
    """A confusion matrix, cut and scaled to what a page can show."""

    classes: int
    labels: list[str]  # Only the classes that are shown.
    cells: list[Cell]
    commonest: list[Cell]  # The most frequent mistakes, among hidden classes too.
    cell_size: int
    font_size: int
    margin: int


def build_heatmap(labels: list, counts: list[list[int]]) -> Heatmap:
    matrix = np.asarray(counts, dtype=np.int64)
    totals = matrix.sum(axis=1)
    errors = matrix - np.diag(matrix.diagonal())
    shown = np.arange(len(labels))
    if len(labels) > _MAX_CLASSES:
        involved = errors.sum(axis=0) + errors.sum(axis=1)
        shown = np.sort(np.argsort(-involved, kind="stable")[:_CLASSES_WHEN_CUT])

    def cell(true: int, predicted: int, row: int = 0, column: int = 0) -> Cell:
        count = int(matrix[true, predicted])
        return Cell(row, column, str(labels[true]), str(labels[predicted]), count, count / totals[true])

    filled = np.argwhere(matrix[np.ix_(shown, shown)]).tolist()
    mixed = np.argwhere(errors)[np.argsort(-errors[errors != 0], kind="stable")[:_MAX_PAIRS]]
    names = [shorten(labels[index], _LABEL_LENGTH) for index in shown]
    cell_size = min(72, 900 // len(shown))
    font_size = min(13, cell_size - 1)
    return Heatmap(
        classes=len(labels),
        labels=names,
        cells=[cell(shown[row], shown[column], row, column) for row, column in filled],
        commonest=[cell(true, predicted) for true, predicted in mixed],
        cell_size=cell_size,
        font_size=font_size,
        margin=round(max(map(_estimate_width, names)) * font_size) + 32,
    )


def _estimate_width(text: str) -> float:
    """Overestimates a text's width in ems, since SVG cannot measure it. East Asian letters are square."""
    return sum(1 if letter >= "\u2e80" else 0.75 if letter.isupper() else 0.6 for letter in text)
