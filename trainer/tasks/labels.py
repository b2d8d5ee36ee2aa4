"""Label names and their ids, agreed between the data and a checkpoint's trained head."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from trainer.errors import UserError, suggestion
from trainer.hub.pretrained import Pretrained

logger = logging.getLogger("trainer")


def is_number(label: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", label) is not None


def _in_order(names: Collection[str]) -> list[str]:
    numeric = all(map(is_number, names))
    return sorted(names, key=lambda name: (float(name.replace(",", ".")) if numeric else 0, name))


@dataclass(frozen=True)
class Labels:
    names: list[str]
    ids: dict[str, int]
    from_checkpoint: bool = False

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


def trained_labels(source: Pretrained, kind: str) -> Labels:
    stored = Labels.stored(source, kind)
    if stored is None:
        raise UserError(
            f"{source.name} has no trained {kind} head, so its answers would be random. "
            "Train it first, then set Model.name to the run's model/ folder."
        )
    return stored


def labels_to_train(source: Pretrained, kind: str, found: Collection[str]) -> Labels:
    """The checkpoint's labels if the data has just those, else new ones."""
    stored = Labels.stored(source, kind)
    if stored and sorted(stored.ids.get(label, -1) for label in found) == list(range(len(stored.names))):
        return stored
    if stored:
        logger.warning(
            "The data's %d labels differ from the %d of %s, so a new output layer is trained.",
            *(len(found), len(stored.names), source.name),
        )
    names = _in_order(found)
    _warn_of_twins(names)
    return Labels.new(names)


def _warn_of_twins(names: list[str]) -> None:
    first_spelling: dict[str, str] = {}
    for name in names:
        twin = first_spelling.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if twin != name:
            logger.warning(
                "The labels %r and %r are two classes. If they are one, spell them alike.", twin, name
            )


def describe_counts(counts: Mapping[str, int]) -> str:
    ranked = [f"{name} {count:,}" for name, count in sorted(counts.items(), key=lambda item: -item[1])]
    listed = ranked if len(ranked) <= 8 else [*ranked[:4], "...", *ranked[-3:]]
    return f"{len(ranked):,}: {', '.join(listed)}"
