"""A tokenizer's special tokens round one text or two, and how many tokens of each fit between them."""

from collections.abc import Sequence
from typing import NamedTuple

import tokenizers


class Slot(NamedTuple):
    """A place in the post-processor's template: a special token's id, or else which text goes there."""

    special: int
    value: int
    type_id: int


Template = tuple[Slot, ...]


def read_templates(backend: tokenizers.Tokenizer) -> tuple[Template, Template]:
    """For a text, and for a pair. They are read off one-token texts, which serves every post-processor."""
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0, "pair": 1}, "text"))
    if backend.post_processor is not None:
        probe.post_processor = backend.post_processor
    single, pair = (
        tuple(map(Slot, encoded.special_tokens_mask, encoded.ids, encoded.type_ids))
        for encoded in (probe.encode("text"), probe.encode("text", "pair"))
    )
    return single, pair


def fill_template(template: Template, parts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
    """The ids of the texts with their special tokens, and the type ids."""
    ids: list[int] = []
    types: list[int] = []
    for slot in template:
        own = [slot.value] if slot.special else parts[slot.value]
        ids += own
        types += [slot.type_id] * len(own)
    return ids, types


def truncate_parts(parts: Sequence[list[int]], room: int, keeps_end: bool) -> list[list[int]]:
    """As transformers' `longest_first`: the shorter text of a pair keeps up to half of the room."""
    allowed = [room]
    if len(parts) == 2:
        first, second = map(len, parts)
        shorter = min(first, second, room // 2)
        allowed = [room - shorter, shorter] if first > second else [shorter, room - shorter]
    return [
        ids[max(0, len(ids) - most) :] if keeps_end else ids[:most]
        for ids, most in zip(parts, allowed, strict=True)
    ]
