"""A confusion matrix, cut and scaled to what a page can show."""

from dataclasses import dataclass

import numpy as np

from trainer.reports.rendering import shorten

_MAX_CLASSES = 80
_CLASSES_WHEN_CUT = 40
_MAX_PAIRS = 10
_LABEL_LENGTH = 40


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
