"""A student's labels and its teacher's, matched by name."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from trainer.errors import UserError
from trainer.labels.vocabulary import Labels, match_names, named_labels_to_train, rows_of_classes
from trainer.tasks.base import Task

logger = logging.getLogger("trainer")

_MOST_NAMED = 20


def adopt_labels(student: Task, teachers: Labels) -> Labels:
    """Gives the teacher's labels, and their other spellings, to a student whose file has none."""
    labels = named_labels_to_train(student.source, student.name, teachers.names, student.schema)
    rows = match_names(teachers.names, labels.names)
    names = {spelling: teachers.names[row] for spelling, row in teachers.ids.items()}
    spellings = {spelling: rows[name] for spelling, name in names.items() if name in rows}
    return replace(labels, ids=labels.ids | spellings)


def add_unseen_classes(counts: Mapping[str, int], teachers: Labels) -> dict[str, int]:
    """A small file may lack a rare class, which the teacher still teaches."""
    seen = match_names(counts, teachers.names)
    if len(seen) < len(counts):
        return dict(counts)
    return {**counts} | {name: 0 for row, name in enumerate(teachers.names) if row not in seen.values()}


def rows_in_teacher(labels: Labels, teacher: Task, teachers: Labels) -> list[int]:
    """For each of the student's labels, its row in the teacher's head."""
    rows = {} if all(map(str.isdecimal, labels.names)) else rows_of_classes(labels.names, teachers)
    rows = {name: teachers.ids[name] for name in labels.names if name in teachers.ids} | rows
    if sorted(rows.values()) != list(range(len(teachers.names))) or len(rows) != len(labels.names):
        raise UserError(
            f"The labels to learn are {_list_names(labels.names)}, but those of {teacher.source.name} "
            f"(Distillation.teacher) are {_list_names(teachers.names)}. They are matched by name: rename "
            "them in the data, or in the teacher's config.json."
        )
    if guessed := [name for name in labels.names if not match_names([name], [teachers.names[rows[name]]])]:
        matched = [f"{name} is its {teachers.names[rows[name]]}" for name in guessed]
        logger.warning(f"The teacher names its labels otherwise. Here {_list_names(matched)}.")
    return [rows[name] for name in labels.names]


def _list_names(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
