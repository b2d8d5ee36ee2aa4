"""Merges the scans of a mixture's sources."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from trainer.data.readers.cells import is_number
from trainer.errors import UserError
from trainer.labels.class_names import NO_LABEL, name_of


def merge_scans(scans: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Flags are joined with `any`, and counts are summed. For other values, the first that is set wins."""
    merged: dict[str, Any] = {}
    for key in next(iter(scans.values())):
        values = [scan[key] for scan in scans.values()]
        if isinstance(values[0], bool):
            merged[key] = any(values)
        elif isinstance(values[0], int):
            merged[key] = sum(values)
        elif isinstance(values[0], dict):
            merged[key] = Counter()
            for counts in values:
                merged[key].update(counts)
        else:
            merged[key] = next(filter(None, values), values[0])
    return merged


def check_alike(kinds: Mapping[str, str]) -> None:
    """Refuses sources that differ. `kinds` maps each source's path to a description of what it has."""
    (first, kind), *others = kinds.items()
    for path, other in others:
        if other != kind:
            raise UserError(
                f"{first} has {kind}, but {path} has {other}. The sources of Data.mixture must agree."
            )


def check_labels_alike(scans: Mapping[str, dict[str, Any]]) -> None:
    """Refuses a mix of numbers and names, since 0 and "negative" would become two classes."""
    kinds = {
        path: "labels that are " + ("numbers" if all(map(is_number, scan["counts"])) else "names")
        for path, scan in scans.items()
        if scan["counts"]
    }
    if kinds:
        check_alike(kinds)


def count_by_class_name(scan: dict[str, Any], names: list[str] | None, path: str) -> dict[str, Any]:
    """Counts a ClassLabel's rows by name, since each source may number its classes differently."""
    if not scan["class_names"]:
        return scan
    counts = {label: count for label, count in scan["counts"].items() if label != NO_LABEL}
    if not names:
        return scan | {"counts": counts, "class_names": None}
    named = dict.fromkeys(names, 0) | {name_of(label, names, path): count for label, count in counts.items()}
    return scan | {"counts": named, "class_names": None, "words": [[names[0], path]]}
