"""What a person sees: summaries, scores, and a progress bar on a terminal or plain lines elsewhere."""

import datetime
import logging
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from rich import progress
from rich.console import Console

from trainer.reports.rendering import flat_scores

logger = logging.getLogger("trainer")

_YEAR_SECONDS = 365 * 24 * 3600


def show_table(rows: list[list[str]]) -> None:
    """Aligns the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True)]
        logger.info("  ".join([first.ljust(widths[0]), *cells]))


def show_summary(summary: Mapping[str, str]) -> None:
    width = max(map(len, summary)) + 2
    for name, text in summary.items():
        logger.info(name.ljust(width) + text.replace("\n", "\n" + " " * width))


def _format_number(value: Any) -> str:
    if not isinstance(value, float):
        return "-" if value is None else f"{value:,}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e4 or value == 0 else f"{value:.3g}"


def show_scores(metrics: Mapping[str, Any], title: str = "Evaluation", classes: bool = True) -> None:
    if classes and metrics.get("per_class"):
        columns = ["precision", "recall", "f1", "support"]
        rows = [
            [name, *(_format_number(scores[column]) for column in columns)]
            for name, scores in metrics["per_class"].items()
        ]
        show_table([["class", *columns], *rows])
    scores = (f"{name} {_format_number(value)}" for name, value in flat_scores(metrics).items())
    logger.info("%s: %s", title, ", ".join(scores))


def show_gain(start: Mapping[str, float], metrics: Mapping[str, Any]) -> None:
    changes = [
        f"{name} {_format_number(float(start[name]))} -> {_format_number(float(value))}"
        for name, value in flat_scores(metrics).items()
        if name in start
    ]
    if changes:
        logger.info("From before training to now: %s", ", ".join(changes))


class Progress:
    def __init__(self, title: str, done: int, total: int) -> None:
        self.total = total
        self._first_done: int | None = None
        self._first_done_at = 0.0
        self._shown_at = time.monotonic()
        self._bar = None
        if sys.stdout.isatty() and logger.isEnabledFor(logging.INFO):
            self._bar = progress.Progress(
                progress.TextColumn(title),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("left  {task.description}", markup=False),
                console=Console(),
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, done: int) -> None:
        # The first step includes compiling, so the time left is judged from the later ones.
        if self._first_done is None:
            self._first_done = done
            self._first_done_at = time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=done)

    def _time_left(self, done: int) -> str:
        if self._first_done is None or done == self._first_done:
            return ""
        seconds_each = (time.monotonic() - self._first_done_at) / (done - self._first_done)
        seconds = seconds_each * (self.total - done)
        if seconds > _YEAR_SECONDS:  # The run is meant to end by early stopping or a signal.
            return "  over a year left"
        return f"  {datetime.timedelta(seconds=round(seconds))} left"

    def show(self, line: Mapping[str, Any]) -> None:
        text = f"loss {_format_number(line['loss'])}  {line['tokens_per_second']:,.0f} tokens/s"
        if "reward" in line:
            text = f"reward {_format_number(line['reward'])}  {text}"
        if self._bar:
            self._bar.update(self._task, description=text)
            return
        step = line["step"]
        rate = line["learning_rate"]
        norm = _format_number(line["grad_norm"])
        logger.info(
            f"step {step}/{self.total}  {text}  rate {rate:.2e}  grad norm {norm}{self._time_left(step)}"
        )

    def count(self, done: int, total: int) -> None:
        """Advances a pass that logs no steps, such as evaluation. With no bar, prints a line every 30 s."""
        self.advance(done)
        if not self._bar and time.monotonic() - self._shown_at > 30:
            self._shown_at = time.monotonic()
            logger.info(f"batch {done}/{total}{self._time_left(done)}")
