"""A student's labels and its teacher's, matched by name."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from trainer.errors import UserError
from trainer.labels.vocabulary import Labels, match_names, named_labels_to_train, rows_of_classes
from trainer.tasks.base import Task

logger = logging.getLogger("trainer")

_MOST_NAMED = 20


def taken_over(student: Task, teachers: Labels) -> Labels:
    """For a student whose file has no labels. An evaluation file may spell them as for the teacher."""
    labels = named_labels_to_train(student.source, student.name, teachers.names, student.schema)
    rows = match_names(teachers.names, labels.names)
    spellings = {
        spelling: rows[teachers.names[row]]
        for spelling, row in teachers.ids.items()
        if teachers.names[row] in rows
    }
    return replace(labels, ids=labels.ids | spellings)


def with_unseen(counts: Mapping[str, int], teachers: Labels) -> dict[str, int]:
    """A small file may lack a rare class, which the teacher still teaches."""
    seen = match_names(counts, teachers.names)
    if len(seen) < len(counts):
        return dict(counts)
    return {**counts} | {name: 0 for row, name in enumerate(teachers.names) if row not in seen.values()}


def rows_in_teacher(student: Task, labels: Labels, teacher: Task, teachers: Labels) -> list[int]:
    """For each of the student's labels, its row in the teacher's head."""
    rows = rows_of_classes(labels.names, teachers) if not _are_numbers(labels) else {}
    rows = {name: teachers.ids[name] for name in labels.names if name in teachers.ids} | rows
    if sorted(rows.values()) != list(range(len(teachers.names))) or len(rows) != len(labels.names):
        raise UserError(
            f"The labels to learn are {_listed(labels.names)}, but those of {teacher.source.name} "
            f"(Distillation.teacher) are {_listed(teachers.names)}. They are matched by name: rename them in "
            "the data, or in the teacher's config.json."
        )
    if guessed := [name for name in labels.names if not match_names([name], [teachers.names[rows[name]]])]:
        matched = [f"{name} is its {teachers.names[rows[name]]}" for name in guessed]
        logger.warning(f"The teacher names its labels otherwise. Here {_listed(matched)}.")
    return [rows[name] for name in labels.names]


def _are_numbers(labels: Labels) -> bool:
    return all(name.isdecimal() for name in labels.names)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
