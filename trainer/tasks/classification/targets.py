"""A classification row's target, from its label cells. Rows that have none are refused or counted."""

import re
from typing import Any

from trainer.data import readers
from trainer.data.formats.columns import Columns
from trainer.data.readers.cells import is_number
from trainer.data.split import Split
from trainer.errors import UserError, suggestion
from trainer.labels import missing
from trainer.labels.class_names import NO_LABEL, find_binary_targets, name_of
from trainer.labels.scan import has_text, read_labels
from trainer.labels.vocabulary import rows_of_classes
from trainer.tasks.base import Task
from trainer.tasks.classification import label_choice
from trainer.tasks.classification.problems import Binary, MultiLabel, Regression, SingleLabel, to_probability
from trainer.tasks.classification.settings import ClassificationSettings

_OTHER_NUMBER = re.compile(r"[-+−]?[\d.,' ]*\d|true|false")  # other forms that `readers.number_of` reads


class LabelReader:
    """Reads the targets of one table's rows, once the model's labels are known."""

    def __init__(
        self, task: Task, problem: SingleLabel, table: readers.Table, columns: Columns, split: Split
    ) -> None:
        self.config = task.config
        self.separator = task.config.get(ClassificationSettings).label_separator
        self.problem = problem
        self.table = table
        self.columns = columns
        self.split = split
        stored_names = table.class_names.get(columns.labels[0]) if len(columns.labels) == 1 else None
        self.is_class_label = bool(stored_names)
        names = label_choice.usable_names(task, stored_names)
        self.class_names = names if names and not isinstance(problem, Regression) else []
        self.class_rows = rows_of_classes(self.class_names, problem.labels)
        self.binary_targets = None
        if names and isinstance(problem, Binary):
            self.binary_targets = find_binary_targets(names, split.path)

    def read_target(self, row: readers.Row) -> Any:
        """A label, a list of labels or a number. None for a row that is skipped."""
        given = read_labels(row, self.table, self.columns, self.separator)
        labels = given if isinstance(given, list) else list(filter(None, [given]))
        if self._gives_units(row, labels):
            self.split.remarks["skipped: units or a note, with no text"] += 1
            return None
        present = [label for label in labels if not self._is_missing(label)]
        if labels and not present:
            self._skip(f"{row.where} has {labels[0]}, which in this column means no label.")
            return None
        if self.class_names:
            present = [self._to_label(integer, row.where) for integer in present]
        if self.binary_targets:
            present = [name_of(integer, self.binary_targets, row.where) for integer in present]
        if isinstance(self.problem, MultiLabel):
            return present
        if len(present) > 1:
            raise UserError(f"{row.where} has {len(present)} labels, but the problem is {self.problem.name}.")
        if not present:
            self._skip(f"{row.where} has no label.")
            return None
        if type(self.problem) is Regression and not isinstance(given, list):
            return readers.number_of(row, self.columns.labels[0])
        return present[0]

    def _to_label(self, integer: str, where: str) -> str:
        """The model's label for an integer of a ClassLabel column."""
        name = name_of(integer, self.class_names, where)
        known = self.problem.labels.names
        if name not in self.class_rows:
            raise UserError(
                f"{where}: the file calls the label {integer} {name!r}, which is not among the model's "
                f"labels. {suggestion(name, known[:200])} If the file's classes are the model's, "
                "in the same order, set Classification.class_names=False."
            )
        return known[self.class_rows[name]]

    def _is_known(self, label: str) -> bool:
        if isinstance(self.problem, Binary):
            return to_probability(label) is not None
        if isinstance(self.problem, Regression):
            return is_number(label) or _OTHER_NUMBER.fullmatch(label) is not None
        return label in self.problem.labels.ids

    def _is_missing(self, label: str) -> bool:
        if self.is_class_label:
            return label == NO_LABEL
        return not self._is_known(label) and missing.may_be_missing(label)

    def _gives_units(self, row: readers.Row, labels: list[str]) -> bool:
        """Whether the row holds units or a note: it has no text, and no label that the model knows."""
        if not labels or any(self._is_known(label) or is_number(label) for label in labels):
            return False
        return not has_text(row, self.columns)

    def _skip(self, reason: str) -> None:
        missing.refuse_unless_skipping(reason, self.config.data)
        self.split.remarks["skipped: no label"] += 1
