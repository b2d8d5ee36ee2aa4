"""Entity-level scores for NER. BIO and BIOES tags are read as in seqeval's default mode and conlleval."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.metrics.classification import ClassScorer

OPENING = "BSU"  # the prefixes of a word that starts an entity
CLOSING = "ESLU"  # the prefixes of a word that ends an entity
_PREFIXED = re.compile(r"[BIMESLU]-.*|[BIMES]")


def _normalise_prefix(tag: str) -> str:
    """Rewrites `b-PER` and `B_PER` as `B-PER`."""
    return re.sub(r"(?i)^([BIMESLU])[-_]", lambda found: f"{found[1].upper()}-", tag)


def usual_spellings(tag_set: Sequence[str]) -> dict[str, str]:
    """Maps each tag to its standard form. If `O` is absent, tags with no prefix, such as `0`, become `O`."""
    spellings = {tag: _normalise_prefix(tag) for tag in tag_set}
    if "O" in tag_set:
        return spellings
    return {tag: usual if _PREFIXED.fullmatch(usual) else "O" for tag, usual in spellings.items()}


def are_entities(tag_set: Sequence[str]) -> bool:
    """Whether tags say where spans begin and end. Bare ids and parts of speech do not."""
    inside = [_normalise_prefix(tag) for tag in tag_set if tag not in ("O", "o", "0")]
    return 2 * sum(_PREFIXED.fullmatch(tag) is not None for tag in inside) > len(inside)


def spell_as_entities(tag_set: Sequence[str]) -> dict[str, str]:
    """Maps each tag to one with a BIOES prefix, even if the model's tags have no prefixes."""
    if are_entities(tag_set):
        return usual_spellings(tag_set)
    # Beside `O`, bare types such as `PER` mark runs of words. Parts of speech mark one word each.
    prefix = "I" if "O" in tag_set else "S"
    return {tag: tag if tag == "O" else f"{prefix}-{tag}" for tag in tag_set}


def split_tag(tag: str) -> tuple[str, str]:
    """Returns the prefix and the entity type. A tag with no prefix marks a one-word entity."""
    if tag == "O" or _PREFIXED.fullmatch(tag):
        return tag[0], tag[2:] or "_"
    return "S", tag


def extract_entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Returns each entity's type, and the indices of its first and last words."""
    found = set()
    start = 0
    open_type = None
    for index, tag in enumerate([*tags, "O"]):
        prefix, kind = split_tag(tag)
        if open_type is not None and (prefix in OPENING + "O" or kind != open_type):
            found.add((open_type, start, index - 1))
            open_type = None
        if prefix != "O" and open_type is None:
            start = index
            open_type = kind
        if prefix in CLOSING:
            found.add((kind, start, index))
            open_type = None
    return found


class EntityCounts:
    def __init__(self, spellings: Mapping[str, str] | None = None) -> None:
        self.spellings = spellings or {}
        self.pairs: Counter[tuple[str | None, str | None]] = Counter()  # true type, and predicted

    def add(self, true_tags: Sequence[str], predicted_tags: Sequence[str]) -> None:
        true = extract_entities([self.spellings.get(tag, tag) for tag in true_tags])
        predicted = extract_entities([self.spellings.get(tag, tag) for tag in predicted_tags])
        self.pairs.update((kind, kind) for kind, _, _ in true & predicted)
        self.pairs.update((kind, None) for kind, _, _ in true - predicted)
        self.pairs.update((None, kind) for kind, _, _ in predicted - true)

    def scores(self) -> dict[str, Any]:
        scorer = ClassScorer.from_counts(self.pairs)
        return {**scorer.average_scores("micro"), "per_class": scorer.per_class()}


class WordCounts(EntityCounts):
    """Word-level scores for each tag, for tags such as parts of speech that do not form entities."""

    def add(self, true_tags: Sequence[str], predicted_tags: Sequence[str]) -> None:
        self.pairs.update(zip(true_tags, predicted_tags, strict=True))

    def scores(self) -> dict[str, Any]:
        return {"per_class": ClassScorer.from_counts(self.pairs).per_class()}


def make_counts(tag_set: Sequence[str]) -> EntityCounts:
    return EntityCounts(usual_spellings(tag_set)) if are_entities(tag_set) else WordCounts()
