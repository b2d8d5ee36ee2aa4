"""Which other columns are part of the same example as the text, and whether it already has their content."""

import re
from collections.abc import Iterator
from typing import Any

from trainer.data import column_names
from trainer.data.formats import chat
from trainer.data.readers.cells import as_text
from trainer.data.readers.columns import Column

WEIGHTS = ("weight", "sample_weight", "loss_weight")  # the loss weight of a whole row
_PAIRS = (*column_names.PAIRS, ("text", "text_pair"))
_STEMS = column_names.ANY_TEXT - {"source"}  # `source1` and `source2` say where two texts came from

_SECOND_TEXTS = {"context", "contexts", "passage", "premise", "hypothesis", "claim", "evidence", "text_pair"}
_ASPECTS = {"aspect", "aspect_term"}
_OPTION = re.compile(r"(choice|option|ending)(s|_?\d|_?[a-e])|op[a-e]")
_CONVERSATIONS = {"messages", "conversation", "conversations"}
# A reply is part of the example only beside a request. Beside a plain `text` it is metadata.
_REQUESTS = {"question", "query", "prompt", "instruction", "anchor"}
_REPLIES = {"answer", "response", "reply", "completion", "output", "chosen", "rejected"}
_MATERIAL = {"input", "text", "document", "doc", "article", "paragraph", "sentence", "positive", "negative"}


def pairs_by_name(free: list[Column], texts: list[Column]) -> list[list[Column]]:
    """`premise` and `hypothesis`, `sentence1` and `sentence2`, and the like."""
    by_key = {column.key: column for column in free}
    pairs = [[by_key[first], by_key[second]] for first, second in _PAIRS if {first, second} <= by_key.keys()]
    by_member = {column_names.parse_pair_member(column.name): column for column in free}
    less_likely = []
    for member, first in by_member.items():
        if member is None:
            continue
        stem, is_first = member
        second = by_member.get((stem, False))
        if not is_first or second is None:
            continue
        if stem in _STEMS:
            pairs.append([first, second])
        elif first in texts and second in texts:
            less_likely.append([first, second])
    return pairs or less_likely


def _stem(column: Column) -> str:
    return re.sub(r"_?\d$|_[a-c]$", "", column.key)


def is_option(column: Column) -> bool:
    """Whether it holds answers to choose from. Columns named by one letter do where A, B and C are there."""
    if column.yes_or_no:
        return False
    if column.key in ("a", "b", "c", "d", "e"):
        return {"a", "b", "c"} <= set(map(column_names.key, column.table.columns))
    return _OPTION.fullmatch(column.key) is not None


def belongs_with(text: Column, other: Column) -> bool:
    if other.numeric or not other.values:
        return False
    if is_option(other):
        return True
    if other.key in _ASPECTS:
        return not other.yes_or_no
    if other.key in _CONVERSATIONS:
        return other.nested and not text.sentences
    if not other.wordy:
        return False
    if other.key in _SECOND_TEXTS:
        return not other.categorical
    keys = {text.key, other.key}
    if keys & _REQUESTS and keys & (_REPLIES | _MATERIAL):
        return True
    return text.key != other.key and _stem(text) == _stem(other) and _stem(text) in _STEMS


def iterate_texts(cell: Any) -> Iterator[str]:
    """The texts in a cell, at any depth. Of a chat turn, only the content counts."""
    cell = chat.parse_records(cell)
    if isinstance(cell, dict):
        cell = [cell[key] for key in chat.CONTENT_KEYS if key in cell] or list(cell.values())
    if isinstance(cell, list | tuple):
        yield from (text for item in cell for text in iterate_texts(item))
    elif (text := as_text(cell)).strip() not in ("", "[]"):
        yield text


def contains_text(whole: str, cell: Any) -> bool:
    """Whether the text already has all that the cell says, apart from spacing."""
    absent = [text for text in iterate_texts(cell) if text not in whole]
    if not absent:
        return True
    squeezed = "".join(whole.split())
    return all("".join(text.split()) in squeezed for text in absent)


def is_lost(column: Column, cell: Any, example: str) -> bool:
    """Whether leaving this cell out changes the example."""
    if column.key in WEIGHTS:
        return as_text(cell).strip() not in ("", "1", "1.0")
    return not contains_text(example, cell)


def is_restated(column: Column, others: list[Column]) -> bool:
    """Whether the other columns say all that this one does, in every sampled row."""
    for row in column.table.sample:
        whole = "\n".join(as_text(row.values[other.index]) for other in others)
        if not contains_text(whole, row.values[column.index]):
            return False
    return True
