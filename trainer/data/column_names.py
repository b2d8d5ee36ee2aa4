"""The usual names of columns, by role. Each role has tiers of names, and an earlier tier wins."""

import re
import unicodedata

from trainer.config import Data

Tiers = tuple[frozenset[str], ...]


def _tiers(*lines: str) -> Tiers:
    return tuple(frozenset(line.split()) for line in lines)


TEXT = _tiers(
    "text texts sentence",
    "review reviews content body message comment comments tweet utterance document phrase query question "
    "prompt input article abstract description headline post sms feedback sentences review_text "
    "comment_text tweet_text full_text input_text texte texto",
)
LABEL = _tiers(
    "label labels gold_label",
    "class category categories intent intents sentiment target topic topics emotion polarity quality "
    "is_duplicate tag tags",
    "score rating stars similarity language lang",
)
SOURCE = _tiers(
    "prompt",
    "source src input inputs source_text input_text instruction question text article document dialogue",
)
TARGET = _tiers(
    "target targets tgt target_text output outputs output_text completion",
    "response answer summary highlights translation",
)
PAIRS = (("premise", "hypothesis"), ("question", "sentence"), ("question", "passage"), ("query", "passage"))
WORDS = _tiers("tokens words", "token word")
TAGS = _tiers("tags ner_tags labels", "ner tag label ner_labels", "pos_tags upos chunk_tags")
QUESTION = _tiers("question", "query")
CONTEXT = _tiers("context", "passage", "paragraph", "text")
ANSWERS = _tiers("answers", "answer", "answer_text")

ANY_TEXT = frozenset().union(*TEXT, *SOURCE)
ANY_LABEL = frozenset().union(*LABEL)
ANY_WORDS = frozenset().union(*WORDS)
_KNOWN = frozenset().union(ANY_TEXT, ANY_LABEL, ANY_WORDS, *TARGET, *TAGS, *PAIRS)
_IDENTIFIER = re.compile(r"|(.*_)?(id|idx|index)|[gu]?uid|uuid|q?id_?\d|unnamed_\d+|index_level_\d|row|no|nr")
_NUMBERED = re.compile(r"(?:([12])_(.+)|(.+?)(?:_?([12])|_([ab])))")


def fold(name: str) -> str:
    """Normalises a name's case and spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\u200b", "").casefold().split())


def key(name: str) -> str:
    """Normalises a name to snake case: `Review Text` and `reviewText` become `review_text`."""
    return re.sub(r"[\W_]+", "_", fold(re.sub(r"(?<=[a-z])(?=[A-Z][a-zD])", "_", name))).strip("_")


def is_identifier(name: str) -> bool:
    return _IDENTIFIER.fullmatch(key(name)) is not None


def parse_pair_member(name: str) -> tuple[str, bool] | None:
    """For `sentence1`, `text_b` or `#2 String`: the stem, and whether it is the first of the two."""
    match = _NUMBERED.fullmatch(key(name))
    return (match[2] or match[3], (match[1] or match[4] or match[5]) in "1a") if match else None


def is_chosen(cell: str, data: Data) -> bool:
    """Whether a setting such as Data.text_column gives this name."""
    labels = data.label_column if isinstance(data.label_column, list | tuple) else [data.label_column]
    chosen = (data.text_column, data.pair_column, data.target_column, *labels)
    spelled = (name for name in chosen if isinstance(name, str) and not name.isdigit())
    return 0 < len(cell) < 300 and any(fold(name) == fold(cell) for name in spelled)


def is_known(cell: str, data: Data) -> bool:
    """Whether a cell reads as a column name: a usual one, or one that the settings mention."""
    if not 0 < len(cell) < 300 or not cell.strip():
        return False
    if is_chosen(cell, data):
        return True
    if cell.rstrip()[-1] in ".!?:" or cell.lstrip()[0] in "=*":
        return False
    member = parse_pair_member(cell)
    return key(cell) in _KNOWN or key(cell) in ("id", "idx", "index") or bool(member and member[0] in _KNOWN)
