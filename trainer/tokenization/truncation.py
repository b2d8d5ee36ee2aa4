"""Chooses the tokens that a long prompt keeps.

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
from trainer.tokenization.tokenizer import Encoder

# A template's own text, such as its list of tools, keeps so many tokens. They hold the names of the roles.
_FEWEST_BETWEEN_MARKERS = 32


class _Tier(NamedTuple):
    """Texts that may be cut together, the longest first."""

    texts: list[Span]
    fewest: int  # tokens that each keeps


def _find_old_exchanges(parts: PromptParts) -> list[Span]:
    """Each runs from one request's text to the next one's, so that without it the frame is still whole."""
    exchanges = itertools.pairwise(start for start, _ in parts.requests)
    return [
        (start, end)
        for start, end in exchanges
        if not any(start <= system < end for system, _ in parts.systems)
    ]


def _split_at_markers(encoder: Encoder, ids: list[int], parts: PromptParts) -> list[Span]:
    """The stretches of ordinary text between special tokens. None of them crosses into an exchange."""
    markers = np.flatnonzero(np.isin(ids, list(encoder.backend.get_added_tokens_decoder()))).tolist()
    requests = [start for start, _ in parts.requests]
    edges = sorted({0, len(ids), *markers, *(place + 1 for place in markers), *requests})
    return list(itertools.pairwise(edges))


def _mask_tokens(length: int, dropped: list[Span], texts: list[Span], most: int) -> np.ndarray:
    """Which tokens remain without the dropped spans, when each text keeps up to `most`."""
    kept = np.ones(length, bool)
    for start, end in dropped:
        kept[start:end] = False
    for start, end in texts:
        if end - start > most:
            kept[start + most - most // 2 : end - most // 2] = False
    return kept


def _fit_tier(length: int, exchanges: list[Span], tier: _Tier, room: int) -> np.ndarray | None:
    def fits(dropped: int, most: int) -> bool:
        return bool(_mask_tokens(length, exchanges[:dropped], tier.texts, most).sum() <= room)

    if not fits(len(exchanges), tier.fewest):
        return None
    # An old exchange is worth less than whole texts, except for a text that takes over half of the room.
    long = max(room // 2, tier.fewest)
    dropped = bisect.bisect_left(range(len(exchanges)), True, key=lambda count: fits(count, long))
    too_many = bisect.bisect_left(range(room + 1), True, key=lambda most: not fits(dropped, most))
    return _mask_tokens(length, exchanges[:dropped], tier.texts, too_many - 1)


def choose_tokens(encoder: Encoder, ids: list[int], parts: PromptParts, room: int, limit: int) -> np.ndarray:
    """A mask of up to `room` tokens. A frame that needs more gets more, up to `limit`."""
    exchanges = _find_old_exchanges(parts)
    contexts = parts.contexts + parts.requests[:-1]
    asked = contexts + parts.requests[-1:]

    def list_tiers(size: int) -> Iterator[_Tier]:
        fewest = max(1, size // 8)
        yield _Tier(contexts, 0)
        yield _Tier(asked, fewest)
        yield _Tier(asked + parts.systems, fewest)
        yield _Tier(_split_at_markers(encoder, ids, parts), _FEWEST_BETWEEN_MARKERS)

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
