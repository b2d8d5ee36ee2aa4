"""Signs that a column's distinct values are not the classes that the user means."""

import re
from collections.abc import Collection

from trainer.data import column_names
from trainer.data.readers.cells import is_number

_SEPARATORS = "|;,"
_COLLECTION = re.compile(r"\[.*,.*\]|\(.*,.*\)|\{.*[,:].*\}")
_DATE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T].*)?")
_SPLITS = {"train", "training", "test", "dev", "val", "valid", "validation", "eval"}
_BOOKKEEPING = re.compile(r"(.*_)?(date|datetime|timestamp|created|updated)(_at|_on|_utc)?|fold|url")


def find_joined_label(labels: Collection[str], column: str) -> tuple[str, str] | None:
    """A label that is other labels joined, as `war|drama` beside `war` and `drama`, and what joins them."""
    key = column_names.key(column)
    is_plural = key.endswith("s") and key in column_names.LABEL[0] | column_names.LABEL[1]
    for separator in _SEPARATORS:
        for label in labels:
            if separator not in label or (is_number(label) and not is_plural):  # 3,5 is a number too
                continue
            if all(part.strip() in labels for part in label.split(separator)):
                return label, separator
    return None


def _is_vector(label: str) -> bool:
    """As `0.1,0.9` or `1 0 1`. A single 1 among zeros does name one class."""
    items = re.split(r"[,;|]\s*|\s+", label)
    if is_number(label) or not all(re.fullmatch(r"[01](\.\d+)?", item) for item in items):
        return False
    return sum(float(item) > 0 for item in items) > 1


def find_written_collection(labels: Collection[str]) -> str | None:
    """An example, if most labels are a tuple, a set, a mapping or a vector that was saved as text."""
    found = [label for label in labels if _COLLECTION.fullmatch(label) or _is_vector(label)]
    return found[0] if 2 * len(found) > len(labels) else None


def is_bookkeeping(labels: Collection[str], column: str) -> bool:
    """Whether the column says when a row was made, or which share of the data it is in."""
    if _BOOKKEEPING.fullmatch(column_names.key(column)):
        return True
    return all(map(_DATE.fullmatch, labels)) or {label.lower() for label in labels} <= _SPLITS
