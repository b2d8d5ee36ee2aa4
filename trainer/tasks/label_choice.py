"""From the survey of a label column to what is trained: the problem, its classes and their weights."""

import logging
from typing import NamedTuple

import numpy as np

from trainer.errors import UserError
from trainer.tasks import label_doubts
from trainer.tasks.base import Task
from trainer.tasks.class_names import NO_LABEL, name_of, telling_names
from trainer.tasks.label_survey import MOST_CLASSES, Survey
from trainer.tasks.labels import Labels, is_number, labels_to_train, named_labels_to_train
from trainer.tasks.problems import MultiLabel, Regression, SingleLabel

logger = logging.getLogger("trainer")


class Classes(NamedTuple):
    labels: Labels
    counts: dict[str, int]  # of training rows, by label


def _column_of(task: Task, survey: Survey) -> str:
    return f"The column {survey.column!r} of {task.config.data.train}"


def question_labels(task: Task, survey: Survey) -> None:
    """Stops where the column may mean something other than it would be trained as."""
    column = _column_of(task, survey)
    if survey.vector:
        raise UserError(
            f"{column} gives a number for each class, as in {survey.vector}. Soft and "
            "one-hot labels are not trained. Give each row its class, or a list of its classes, or "
            "set Data.label_column to a column that does."
        )
    if survey.lists or survey.class_names or not survey.counts:
        return
    is_guessed = task.config.data.label_column is None and not survey.well_named
    if is_guessed and label_doubts.is_bookkeeping(survey.counts, survey.column):
        raise UserError(
            f"{column} looks like a note on each row, not its label. "
            "Set Data.label_column to the column of labels, even if it is this one."
        )
    if mark := label_doubts.missing_mark(survey.counts):
        logger.warning(
            f"{column} has the label {mark!r}, which is trained like any other. If it means no label, "
            "empty those cells and set Data.skip_unlabelled=True."
        )
    if task.config.classification.problem in ("single_label", "regression"):
        return
    otherwise = 'If each cell is one label, set Classification.problem to "single_label" or "regression".'
    if joined := label_doubts.joined_labels(survey.counts, survey.column):
        raise UserError(
            f"{column} seems to hold several labels in a cell, as in {joined[0]!r}. To train on each, "
            f'set Classification.label_separator="{joined[1]}". {otherwise}'
        )
    if collection := label_doubts.written_collection(survey.counts):
        raise UserError(
            f"{column} holds several values in a cell, as in {collection!r}. Give each row its class, "
            f'or a list of its classes such as ["a", "b"]. {otherwise}'
        )


def classes_to_train(task: Task, survey: Survey, fewest: int) -> Classes:
    column = _column_of(task, survey)
    counts = dict(survey.counts)
    names = usable_names(task, survey.class_names)
    if survey.class_names:
        counts.pop(NO_LABEL, None)
    if not fewest <= len(counts) <= MOST_CLASSES:
        raise UserError(
            f"{column} holds {len(counts):,} distinct label(s), but classes must number 2 to "
            f"{MOST_CLASSES:,}. Check Data.label_column."
        )
    if survey.textless:
        logger.warning(
            f"The label {survey.textless} has no row with a text, yet it is trained as a class. "
            "If that row holds units, totals or a note, remove it."
        )
    if names:
        counts = {name_of(integer, names, column): count for integer, count in counts.items()}
        labels = named_labels_to_train(task.source, task.name, list(dict.fromkeys(names)), task.schema)
        return Classes(labels, counts)
    labels = labels_to_train(task.source, task.name, counts, task.schema)
    if survey.looks_like_ids and not labels.from_checkpoint:
        doubt = f"{column} has {len(counts):,} distinct values in {survey.rows:,} rows, as ids do."
        if task.config.data.label_column is None:
            raise UserError(
                f"{doubt} Set Data.label_column to the column of labels, even if it is this one. "
                'For numbers to predict, set Classification.problem="regression".'
            )
        logger.warning(f"{doubt} Each value is trained as a class.")
    return Classes(labels, counts)


def usable_names(task: Task, class_names: list[str] | None) -> list[str] | None:
    if not task.config.classification.class_names:
        return None
    return telling_names(class_names)


def stored_problem(task: Task) -> type[SingleLabel]:
    config = task.source.config
    if config.num_labels == 1 and config.problem_type != MultiLabel.stored_as:
        return Regression
    return MultiLabel if config.problem_type == MultiLabel.stored_as else SingleLabel


def guess_problem(task: Task, survey: Survey) -> type[SingleLabel]:
    if survey.lists:
        return MultiLabel
    mostly_numbers = 2 * sum(map(is_number, survey.counts)) > len(survey.counts)
    if survey.fractions and survey.word and mostly_numbers:
        raise UserError(
            f"The labels look like numbers to predict, except {survey.word}. Correct that row, or set "
            'Classification.problem="single_label" if every value is a class.'
        )
    if survey.word or usable_names(task, survey.class_names):
        return SingleLabel
    was_regression = task.source.has_head(task.name) and stored_problem(task) is Regression
    return Regression if survey.fractions or was_regression else SingleLabel


def class_weights(task: Task, problem: SingleLabel, counts: dict[str, int], row_count: int) -> np.ndarray:
    options = task.config.classification
    labels = problem.labels
    weights = np.ones(len(labels.names), np.float32)
    if isinstance(problem, Regression) and (options.class_weights or options.label_smoothing):
        raise UserError("Regression has no classes: unset Classification.class_weights and label_smoothing.")
    if isinstance(options.class_weights, dict):
        for label, weight in options.class_weights.items():
            weights[labels.id_of(str(label), "Classification.class_weights")] = weight
    elif options.class_weights:
        several = isinstance(problem, MultiLabel)
        for label, count in counts.items():
            rivals = row_count - count if several else sum(counts.values()) / len(counts)
            weights[labels.ids[label]] = max(rivals, 1e-9) / max(count, 1)
    return weights
