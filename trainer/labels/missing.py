"""Cells of a label column that are no labels: marks for a missing value, and the units under a header."""

import re
from collections.abc import Collection

from trainer.config import Data
from trainer.data.readers.cells import is_number
from trainer.errors import UserError

IGNORE_INDEX = "-100"  # the label that PyTorch's cross-entropy ignores
_WRITTEN_BY_PROGRAMS = {"nan", "<na>", "#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "\\n"}
_MARKS = _WRITTEN_BY_PROGRAMS | {"na", "n/a", "n.a.", "n.a", "null", "none", "nil", "missing"}
_DASHES = re.compile(r"[-–—.?]+")
_BRACKETED = re.compile(r"\([^()]{0,30}\)|\[[^][]{0,30}\]")


def is_missing_mark(label: str) -> bool:
    """Whether the label would mean a missing value in a column of numbers."""
    return label.lower() in _MARKS or _DASHES.fullmatch(label) is not None


def may_be_missing(label: str) -> bool:
    return is_missing_mark(label) or label == IGNORE_INDEX


def are_numeric(labels: Collection[str]) -> bool:
    return bool(labels) and all(is_number(label) or label in ("true", "false") for label in labels)


def find_missing_marks(labels: Collection[str], are_names_given: bool) -> set[str]:
    """The labels that mean a missing value.

    Among class names, `NA` may be a region and `None` a class, so only marks such as `nan` count there.
    """
    marks = set(filter(is_missing_mark, labels))
    others = set(labels) - marks
    if {label.lower() for label in others} == {"yes", "no"} and not are_names_given:
        return marks
    if not are_numeric(others):
        return set() if are_names_given else {mark for mark in marks if mark.lower() in _WRITTEN_BY_PROGRAMS}
    class_ids = others - {IGNORE_INDEX}
    if IGNORE_INDEX in others and "100" not in class_ids and all(map(str.isdecimal, class_ids)):
        marks.add(IGNORE_INDEX)
    return marks


def is_placeholder(text: str) -> bool:
    """Whether a text cell is empty, or holds only a dash or a unit in brackets."""
    text = text.strip()
    return not text or is_missing_mark(text) or _BRACKETED.fullmatch(text) is not None


def refuse_unless_skipping(problem: str, data: Data) -> None:
    if not data.skip_unlabelled:
        raise UserError(f"{problem} Fill it in, or set Data.skip_unlabelled=True.")
