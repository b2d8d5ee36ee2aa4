"""Label names and their ids (id2label), matched between the data and a checkpoint's classification head."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainer.data.readers.cells import is_number, label_of
from trainer.data.split import DataSchema
from trainer.errors import UserError, suggestion
from trainer.hub.pretrained import Pretrained

logger = logging.getLogger("trainer")


def _sort_names(names: Collection[str]) -> list[str]:
    numeric = all(map(is_number, names))
    return sorted(names, key=lambda name: (float(name.replace(",", ".")) if numeric else 0, name))


def are_placeholders(names: Sequence[str]) -> bool:
    """Whether the names are only numbers, such as LABEL_0, LABEL_1 or 0, 1."""
    numbers = [name.removeprefix("LABEL_") for name in names]
    return "0" in numbers and all(number.isdecimal() or number == "-1" for number in numbers)


def _normalise_name(name: str) -> str:
    return re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)", " ", name.casefold())


def match_names(found: Collection[str], known: Sequence[str]) -> dict[str, int]:
    """Maps each found name to its index in `known`, ignoring case. No index is used twice."""
    indices: dict[str, int] = {}
    for form in (str, _normalise_name):
        if len(indices) == len(found):
            break
        taken = set(indices.values())
        free = {form(name): index for index, name in enumerate(known) if index not in taken}
        for name in found:
            if name not in indices and form(name) in free:
                indices[name] = free.pop(form(name))
    return indices


def _match_shortened(found: Collection[str], known: Sequence[str]) -> dict[str, int]:
    """Matches `neg` and `pos` to `NEGATIVE` and `POSITIVE`, but only if every name finds a partner."""
    if len(found) != len(known) or len(known) > 100:
        return {}
    indices = {}
    for name in found:
        ours = _normalise_name(name)
        theirs = enumerate(map(_normalise_name, known))
        alike = [index for index, other in theirs if other.startswith(ours) or ours.startswith(other)]
        if len(alike) == 1:
            indices[name] = alike[0]
    return indices if len(set(indices.values())) == len(known) else {}


@dataclass(frozen=True)
class Labels:
    names: list[str]
    ids: dict[str, int]
    from_checkpoint: bool = False
    # For a new head: maps each row that is initialised from the checkpoint to its row there.
    kept_rows: dict[int, int] = field(default_factory=dict)

    @classmethod
    def new(cls, names: list[str]) -> "Labels":
        return cls(names, {name: index for index, name in enumerate(names)})

    @classmethod
    def stored(cls, source: Pretrained, kind: str) -> "Labels | None":
        """The labels of the checkpoint's head. Data may also give them in another case, or by index."""
        if not source.has_head(kind):
            return None
        names = [str(name) for _, name in sorted(source.config.id2label.items())]
        ids = {} if any(map(is_number, names)) else {str(index): index for index in range(len(names))}
        for spelling in (str.lower, str.upper, str.capitalize, str):
            ids |= {spelling(name): index for index, name in enumerate(names)}
        return cls(names, ids, from_checkpoint=True)

    def id_of(self, label: str, where: str) -> int:
        if label not in self.ids:
            known = "the model's labels" if self.from_checkpoint else "the training file's labels"
            hint = suggestion(label, self.names[:200])
            raise UserError(f"{where}: the label {label!r} is not among {known}. {hint}")
        return self.ids[label]

    def config(self) -> dict[str, dict]:
        return {
            "id2label": {str(index): name for index, name in enumerate(self.names)},
            "label2id": {name: index for index, name in enumerate(self.names)},
        }


def rows_of_classes(class_names: Sequence[str], labels: Labels) -> dict[str, int]:
    """Where a file's declared classes are among a model's labels."""
    rows = _match_shortened(class_names, labels.names) or match_names(class_names, labels.names)
    if len(rows) == len(class_names) or not are_placeholders(labels.names):
        return rows
    # The model was trained on the bare integers, so it has no names to match.
    integers = {name: str(index) for index, name in enumerate(class_names)}
    return {name: labels.ids[integer] for name, integer in integers.items() if integer in labels.ids}


def trained_labels(source: Pretrained, kind: str) -> Labels:
    stored = Labels.stored(source, kind)
    if stored is None:
        raise UserError(
            f"{source.name} has no trained {kind} head, so its answers would be random. "
            "Train it first, then set Model.name to the run's model/ folder."
        )
    return stored


def labels_to_train(source: Pretrained, kind: str, found: Collection[str], schema: DataSchema) -> Labels:
    """The checkpoint's labels if the data has exactly those. Otherwise new ones, reusing shared rows."""
    stored = Labels.stored(source, kind)
    if stored and sorted(stored.ids.get(label, -1) for label in found) == list(range(len(stored.names))):
        return _keep_resumed_order(stored, schema)
    names = _sort_names(found)
    if stored is None:
        return _keep_resumed_order(Labels.new(names), schema)
    rows = match_names(names, stored.names)
    if not rows and stored.names[1:2] == ["LABEL_1"] and are_placeholders(names):
        rows = {name: stored.ids[name] for name in names if name in stored.ids}
    return _keep_resumed_order(_reuse_head(stored, names, rows, source), schema)


def named_labels_to_train(source: Pretrained, kind: str, names: list[str], schema: DataSchema) -> Labels:
    """Like `labels_to_train`, for the names of a ClassLabel column, in the order of its integers."""
    stored = Labels.stored(source, kind)
    if stored is None:
        labels = Labels.new(names)
    else:
        labels = _reuse_head(stored, names, rows_of_classes(names, stored), source)
    # Another of the job's files may give these classes as bare integers, or spell True as true.
    others = {label_of(name) or name: labels.ids[name] for name in names}
    if not any(map(is_number, names)):
        others |= {str(index): labels.ids[name] for index, name in enumerate(names)}
    return _keep_resumed_order(replace(labels, ids=others | labels.ids), schema)


def _reuse_head(stored: Labels, names: list[str], rows: dict[str, int], source: Pretrained) -> Labels:
    """Labels for `names`. `rows` maps those that the checkpoint's head already has to their rows in it."""
    display_names = names
    extends = len(rows) == len(stored.names) and not are_placeholders(stored.names)
    if extends and not all(map(is_number, names)):
        # The checkpoint's classes keep their ids and spelling, and new ones follow.
        added = [name for name in names if name not in rows]
        names = sorted(rows, key=rows.__getitem__) + added
        display_names = stored.names + added
    ids = {name: index for spelling in (display_names, names) for index, name in enumerate(spelling)}
    kept_rows = {ids[name]: row for name, row in rows.items()}
    if len(names) == len(stored.names) and kept_rows == {row: row for row in range(len(names))}:
        return Labels(display_names, ids, from_checkpoint=True)
    outcome = (
        f"the {len(rows)} that both have keep their weights" if rows else "a new output layer is trained"
    )
    logger.warning(
        "The data's %d labels differ from the %d of %s, so %s.",
        *(len(names), len(stored.names), source.name, outcome),
    )
    return Labels(display_names, ids, kept_rows=kept_rows)


def _keep_resumed_order(labels: Labels, schema: DataSchema) -> Labels:
    """A resumed run's head has its rows in the order that the run recorded."""
    if schema.classes is None or schema.classes == labels.names:
        return labels
    return Labels.new(schema.classes)


def refuse_twins(
    source: Pretrained, kind: str, found: Collection[str], schema: DataSchema, remedy: str = ""
) -> None:
    """Refuses labels that differ only in case, width or a last full stop, unless a head has both."""
    stored = Labels.stored(source, kind)
    known = {*(schema.classes or ()), *(stored.names if stored else ())}
    first_spelling: dict[str, str] = {}
    for name in sorted(found):
        twin = first_spelling.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if twin != name and not {twin, name} <= known:
            raise UserError(
                f"The labels {twin!r} and {name!r} would be two classes. Spell them alike.{remedy}"
            )


def describe_counts(counts: Mapping[str, int]) -> str:
    ranked = [f"{name} {count:,}" for name, count in sorted(counts.items(), key=lambda item: -item[1])]
    listed = ranked if len(ranked) <= 8 else [*ranked[:4], "...", *ranked[-3:]]
    return f"{len(ranked):,}: {', '.join(listed)}"
