"""Adds special tokens to a text or a pair, and truncates the texts to fit between them."""

from collections.abc import Sequence
from typing import NamedTuple

import tokenizers


class TemplateItem(NamedTuple):
    """An entry of the post-processor's template. `value` is a special token's id, or a text's index."""

    special: int
    value: int
    type_id: int


Template = tuple[TemplateItem, ...]


def read_templates(backend: tokenizers.Tokenizer) -> tuple[Template, Template]:
    """Returns the templates for a text and for a pair. Probing finds them for any kind of post-processor."""
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0, "pair": 1}, "text"))
    if backend.post_processor is not None:
        probe.post_processor = backend.post_processor
    single, pair = (
        tuple(map(TemplateItem, encoded.special_tokens_mask, encoded.ids, encoded.type_ids))
        for encoded in (probe.encode("text"), probe.encode("text", "pair"))
    )
    return single, pair


def fill_template(template: Template, parts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
    """Returns the ids of the texts with their special tokens, and the token type ids."""
    ids: list[int] = []
    types: list[int] = []
    for item in template:
        piece = [item.value] if item.special else parts[item.value]
        ids += piece
        types += [item.type_id] * len(piece)
    return ids, types


def truncate_parts(parts: Sequence[list[int]], room: int, truncates_left: bool) -> list[list[int]]:
    """Truncates as transformers' `longest_first` does: a pair's shorter text gets up to half of `room`."""
    allowed = [room]
    if len(parts) == 2:
        first, second = map(len, parts)
        shorter = min(first, second, room // 2)
        allowed = [room - shorter, shorter] if first > second else [shorter, room - shorter]
    return [
        ids[max(0, len(ids) - max_tokens) :] if truncates_left else ids[:max_tokens]
        for ids, max_tokens in zip(parts, allowed, strict=True)
    ]
