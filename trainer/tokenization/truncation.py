"""Truncates a long prompt without breaking its chat template or its headings.

Contexts and the oldest exchanges go first, then the request, and the system text last. A text loses its
middle, since an instruction may stand at either end of it.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainer.errors import UserError
from trainer.tokenization.prompt_parts import PromptParts, Span
from trainer.tokenization.tokenizer import Tokenizer

# The minimum kept of a template's own text, such as its tool list. It is enough for a role's name.
_MIN_TEMPLATE_TOKENS = 32


class _Tier(NamedTuple):
    """Spans that may be shortened together. The longest of them loses tokens first."""

    texts: list[Span]
    min_tokens: int  # the number of tokens that each span keeps at least


def _find_old_exchanges(parts: PromptParts) -> list[Span]:
    """An exchange runs from one request to the next, so that removing it leaves the chat well formed."""
    exchanges = itertools.pairwise(start for start, _ in parts.requests)
    return [
        (start, end)
        for start, end in exchanges
        if not any(start <= system < end for system, _ in parts.systems)
    ]


def _split_at_markers(tokenizer: Tokenizer, ids: list[int], parts: PromptParts) -> list[Span]:
    """Returns the spans of ordinary text between special tokens, split again where a request starts."""
    markers = np.flatnonzero(np.isin(ids, list(tokenizer.backend.get_added_tokens_decoder()))).tolist()
    requests = [start for start, _ in parts.requests]
    edges = sorted({0, len(ids), *markers, *(place + 1 for place in markers), *requests})
    return list(itertools.pairwise(edges))


def _mask_tokens(length: int, dropped: list[Span], texts: list[Span], max_tokens: int) -> np.ndarray:
    """Returns which tokens remain after removing `dropped` and shortening each text to `max_tokens`."""
    kept = np.ones(length, bool)
    for start, end in dropped:
        kept[start:end] = False
    for start, end in texts:
        if end - start > max_tokens:
            kept[start + max_tokens - max_tokens // 2 : end - max_tokens // 2] = False
    return kept


def _fit_tier(length: int, exchanges: list[Span], tier: _Tier, room: int) -> np.ndarray | None:
    def fits(dropped: int, max_tokens: int) -> bool:
        return bool(_mask_tokens(length, exchanges[:dropped], tier.texts, max_tokens).sum() <= room)

    if not fits(len(exchanges), tier.min_tokens):
        return None
    # Drop old exchanges before shortening any text, unless that text takes over half of the room.
    long = max(room // 2, tier.min_tokens)
    dropped = bisect.bisect_left(range(len(exchanges)), True, key=lambda count: fits(count, long))
    too_many = bisect.bisect_left(range(room + 1), True, key=lambda max_tokens: not fits(dropped, max_tokens))
    return _mask_tokens(length, exchanges[:dropped], tier.texts, too_many - 1)


def choose_tokens(
    tokenizer: Tokenizer, ids: list[int], parts: PromptParts, room: int, limit: int
) -> np.ndarray:
    """Returns a mask that keeps `room` tokens, or up to `limit` if the template's own text needs more."""
    exchanges = _find_old_exchanges(parts)
    contexts = parts.contexts + parts.requests[:-1]
    asked = contexts + parts.requests[-1:]

    def list_tiers(size: int) -> Iterator[_Tier]:
        min_tokens = max(1, size // 8)
        yield _Tier(contexts, 0)
        yield _Tier(asked, min_tokens)
        yield _Tier(asked + parts.systems, min_tokens)
        yield _Tier(_split_at_markers(tokenizer, ids, parts), _MIN_TEMPLATE_TOKENS)

    def fit(size: int) -> np.ndarray | None:
        masks = (_fit_tier(len(ids), exchanges, tier, size) for tier in list_tiers(size))
        return next((mask for mask in masks if mask is not None), None)

    kept = fit(room)
    if kept is None:
        sizes = range(room, limit + 1)
        enough = bisect.bisect_left(sizes, True, key=lambda size: fit(size) is not None)
        kept = fit(min(room + enough, limit))
    if kept is None:
        raise UserError(
            f"{parts.where}: the prompt does not fit into {limit} tokens even with its texts cut, since its "
            "headings or chat template take the room. Raise Data.max_length, if the model allows it."
        )
    return kept
