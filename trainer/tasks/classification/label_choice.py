"""Chooses what to train from the scan of a label column: the problem, its classes and their weights."""

import numpy as np

from trainer.errors import UserError
from trainer.hub.sentence_transformers.cross_encoder import IDENTITY, SIGMOID, CrossEncoder
from trainer.labels import checks, missing
from trainer.labels.class_names import NO_LABEL, find_binary_targets, informative_names, name_of
from trainer.labels.scan import MOST_CLASSES, LabelScan
from trainer.labels.vocabulary import Labels, is_number, labels_to_train, named_labels_to_train, refuse_twins
from trainer.tasks.base import Task
from trainer.tasks.classification.problems import Binary, MultiLabel, Regression, SingleLabel, to_probability
from trainer.tasks.classification.settings import ClassificationSettings


def _describe_column(task: Task, scan: LabelScan) -> str:
    return f"The column {scan.column!r} of {task.config.data.train}"


def drop_non_labels(task: Task, scan: LabelScan) -> LabelScan:
    """Removes units and marks for a missing value from the scan, unless the head has such a class."""
    options = task.config.get(ClassificationSettings)
    if scan.class_names or isinstance(task.config.data.label_column, list | tuple):
        return scan
    labels = scan.counts.keys() - set(scan.units)
    marks = missing.find_missing_marks(labels, are_names_given=options.problem == "single_label")
    if stored := Labels.stored(task.source, task.name):
        marks -= set(stored.names)
    return scan.without((marks | set(scan.units)) - set(task.schema.classes or ()))


def check_label_column(task: Task, scan: LabelScan) -> None:
    """Refuses a column whose cells may not be the labels that they would be trained as."""
    column = _describe_column(task, scan)
    if scan.vector:
        raise UserError(
            f"{column} gives a number for each class, as in {scan.vector}. Soft and "
            "one-hot labels are not trained. Give each row its class, or a list of its classes, or "
            "set Data.label_column to a column that does."
        )
    if scan.lists or scan.class_names or not scan.counts:
        return
    is_guessed = task.config.data.label_column is None and not scan.well_named
    if is_guessed and checks.is_bookkeeping(scan.counts, scan.column):
        raise UserError(
            f"{column} looks like a note on each row, not its label. "
            "Set Data.label_column to the column of labels, even if it is this one."
        )
    if task.config.get(ClassificationSettings).problem in ("single_label", "regression", "binary"):
        return
    otherwise = 'If each cell is one label, set Classification.problem to "single_label" or "regression".'
    if joined := checks.find_joined_label(scan.counts, scan.column):
        raise UserError(
            f"{column} seems to hold several labels in a cell, as in {joined[0]!r}. To train on each, "
            f'set Classification.label_separator="{joined[1]}". {otherwise}'
        )
    if collection := checks.find_written_collection(scan.counts):
        raise UserError(
            f"{column} holds several values in a cell, as in {collection!r}. Give each row its class, "
            f'or a list of its classes such as ["a", "b"]. {otherwise}'
        )


def classes_to_train(task: Task, scan: LabelScan, fewest: int) -> tuple[Labels, dict[str, int]]:
    """Returns the labels, and how many training rows have each."""
    column = _describe_column(task, scan)
    counts = dict(scan.counts)
    names = usable_names(task, scan.class_names)
    if scan.class_names:
        counts.pop(NO_LABEL, None)
    if not fewest <= len(counts) <= MOST_CLASSES:
        raise UserError(
            f"{column} holds {len(counts):,} distinct label(s), but classes must number 2 to "
            f"{MOST_CLASSES:,}. Check Data.label_column."
        )
    _refuse_odd_labels(task, scan)
    if names:
        counts = {name_of(integer, names, column): count for integer, count in counts.items()}
        labels = named_labels_to_train(task.source, task.name, list(dict.fromkeys(names)), task.schema)
        return labels, counts
    if task.config.get(ClassificationSettings).problem == "auto":
        problem = "multi_label" if scan.lists else "single_label"
        remedy = f' If they do differ, set Classification.problem="{problem}".'
        refuse_twins(task.source, task.name, counts, task.schema, remedy)
    labels = labels_to_train(task.source, task.name, counts, task.schema)
    if scan.looks_like_ids and not labels.from_checkpoint and task.config.data.label_column is None:
        raise UserError(
            f"{column} has {len(counts):,} distinct values in {scan.rows:,} rows, as ids do. "
            "Set Data.label_column to the column of labels, even if it is this one. "
            'For numbers to predict, set Classification.problem="regression".'
        )
    return labels, counts


def _refuse_odd_labels(task: Task, scan: LabelScan) -> None:
    if scan.lists or task.config.get(ClassificationSettings).problem != "auto":
        return
    stored = Labels.stored(task.source, task.name)
    known = {*(task.schema.classes or ()), *(stored.ids if stored else ())}
    for label, where in scan.odd:
        if label not in known:
            raise UserError(
                f"{where} may give units, a total or a note: no other row has its label, {label!r}. Remove "
                'that row, or set Classification.problem="single_label" if the label is a class.'
            )


def usable_names(task: Task, class_names: list[str] | None) -> list[str] | None:
    if not task.config.get(ClassificationSettings).class_names:
        return None
    return informative_names(class_names)


def has_one_logit(task: Task) -> bool:
    return task.source.config.num_labels == 1 and task.source.has_head(task.name)


def stored_problem(task: Task, cross_encoder: CrossEncoder | None) -> type[SingleLabel]:
    config = task.source.config
    if config.num_labels != 1:
        return MultiLabel if config.problem_type == MultiLabel.stored_as else SingleLabel
    # Trust only a saved CrossEncoder's activation, since one in config.json may predate its problem_type.
    if cross_encoder and cross_encoder.stored_files and not gives_logits(task, cross_encoder):
        return Binary
    if config.problem_type == MultiLabel.stored_as:
        return MultiLabel
    return Binary if cross_encoder and config.problem_type != Regression.stored_as else Regression


def gives_logits(task: Task, cross_encoder: CrossEncoder | None) -> bool:
    """Whether a reranker's score is its logit, and not the sigmoid of that."""
    activation = cross_encoder.activation if cross_encoder else SIGMOID
    kind = activation.rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise UserError(
            f"{task.source.name} scores with {activation}, but only {SIGMOID} and {IDENTITY} are supported. "
            'For its logits, set Classification.problem="regression".'
        )
    return kind == "Identity"


def suits_reranker(task: Task, scan: LabelScan, cross_encoder: CrossEncoder | None) -> bool:
    """Whether the checkpoint's one logit should be trained on these labels with binary cross-entropy."""
    if scan.lists or task.schema.classes or not has_one_logit(task):
        return False
    labels = scan.counts.keys() - {NO_LABEL} if scan.class_names else scan.counts.keys()
    probabilities = set(map(to_probability, labels))
    if stored_problem(task, cross_encoder) is Binary:
        return None not in probabilities
    return probabilities <= {0, 1} and task.source.config.problem_type != Regression.stored_as


def count_binary_targets(task: Task, scan: LabelScan) -> dict[str, int]:
    names = usable_names(task, scan.class_names)
    if not names:
        return scan.counts
    targets = find_binary_targets(names, _describe_column(task, scan))
    return {target: scan.counts.get(str(integer), 0) for integer, target in enumerate(targets)}


def guess_problem(task: Task, scan: LabelScan, cross_encoder: CrossEncoder | None) -> type[SingleLabel]:
    if scan.lists:
        return MultiLabel
    if suits_reranker(task, scan, cross_encoder):
        return Binary
    mostly_numbers = 2 * sum(map(is_number, scan.counts)) > len(scan.counts)
    if scan.fractions and scan.word and mostly_numbers:
        raise UserError(
            f"The labels look like numbers to predict, except {scan.word}. Correct that row, or set "
            'Classification.problem="single_label" if every value is a class.'
        )
    if scan.word or task.schema.classes or usable_names(task, scan.class_names):
        return SingleLabel
    was_regression = has_one_logit(task) and stored_problem(task, cross_encoder) is not MultiLabel
    return Regression if scan.fractions or was_regression else SingleLabel


def _weigh_positives(wanted: str | dict[str, float], counts: dict[str, int]) -> float:
    if isinstance(wanted, dict):
        if [to_probability(str(label)) for label in wanted] != [1]:
            raise UserError(
                'A reranker weighs only its positives, as in Classification.class_weights={"1": 4}.'
            )
        return next(iter(wanted.values()))
    shares = [(to_probability(label), count) for label, count in counts.items()]
    positives = sum(share * count for share, count in shares if share is not None)
    negatives = sum((1 - share) * count for share, count in shares if share is not None)
    return negatives / positives if positives else 1.0


def class_weights(task: Task, problem: SingleLabel, counts: dict[str, int], row_count: int) -> np.ndarray:
    options = task.config.get(ClassificationSettings)
    labels = problem.labels
    weights = np.ones(len(labels.names), np.float32)
    if isinstance(problem, Binary):
        return weights * _weigh_positives(options.class_weights, counts) if options.class_weights else weights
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
