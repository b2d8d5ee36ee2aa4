"""Truncates a long prompt without breaking its chat template or its headings.

Contexts and the oldest exchanges go first, then the request, and the system text last. A text loses its
middle, since an instruction may stand at either end of it. To find those parts among the tokens, the prompt
is written a second time with marks round each of them, so no template needs to be understood.
"""

import bisect
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from trainer.data.formats.chat import Conversation, Message
from trainer.data.formats.texts import CLOSE, CONTEXT, REQUEST, SYSTEM, mark_text
from trainer.errors import UserError
from trainer.tokenization.blocks import count_tokens_before
from trainer.tokenization.tokenizer import Tokenizer

Span = tuple[int, int]

_MARK = re.compile(f"[{CONTEXT}-{CLOSE}]")
_KIND_OF_ROLE = {"user": REQUEST, "system": SYSTEM, "developer": SYSTEM}
# The minimum kept of a template's own text, such as its tool list. It is enough for a role's name.
_MIN_TEMPLATE_TOKENS = 32


@dataclass(frozen=True)
class PromptParts:
    """Spans of tokens. All other tokens are fixed text: start tokens, headings or the template's words."""

    requests: list[Span]
    contexts: list[Span]  # these include tools' results and earlier replies
    systems: list[Span]
    where: str

    def within(self, length: int) -> "PromptParts":
        """Returns the parts, clipped to the first `length` tokens."""

        def clip(spans: list[Span]) -> list[Span]:
            return [(start, min(end, length)) for start, end in spans if start < length]

        return PromptParts(clip(self.requests), clip(self.contexts), clip(self.systems), self.where)


def _mark_turn(message: Message) -> Message:
    kind = _KIND_OF_ROLE.get(message["role"], CONTEXT)
    return message | {"content": mark_text(message["content"], kind)} if message.get("content") else message


def _mark_document(document: dict[str, Any]) -> dict[str, Any]:
    return {
        key: mark_text(each, CONTEXT) if isinstance(each, str) else each for key, each in document.items()
    }


def mark_conversation(conversation: Conversation) -> Conversation:
    variables = dict(conversation.variables)
    if variables.get("documents"):
        variables["documents"] = list(map(_mark_document, variables["documents"]))
    return replace(conversation, messages=list(map(_mark_turn, conversation.messages)), variables=variables)


def _read_marks(marked: str) -> tuple[str, list[tuple[str, Span]]]:
    """Returns the text without its marks, and the kind and the character span of each marked part."""
    parts = []
    opened = None
    for earlier_marks, mark in enumerate(_MARK.finditer(marked)):
        offset = mark.start() - earlier_marks
        if mark[0] == CLOSE and opened:
            kind, start = opened
            parts.append((kind, (start, offset)))
        opened = None if mark[0] == CLOSE else (mark[0], offset)
    return _MARK.sub("", marked), parts


def plain_prompt_parts(tokenizer: Tokenizer, ids: list[int], where: str) -> PromptParts:
    """Treats everything after the start tokens as a single request."""
    return PromptParts([(tokenizer.count_start_tokens(ids), len(ids))], [], [], where)


def locate_parts(tokenizer: Tokenizer, marked: str, ids: list[int], where: str) -> PromptParts:
    """`ids` are those of the unmarked prompt. Start tokens may come before them, and a target after."""
    text, parts = _read_marks(marked)
    (encoding,) = tokenizer.encode_with_offsets([text])
    own = encoding.ids
    start_tokens = tokenizer.count_start_tokens(ids)
    added = 0 if tokenizer.count_start_tokens(own) else start_tokens
    spans: dict[str, list[Span]] = {REQUEST: [], CONTEXT: [], SYSTEM: []}
    for kind, (first, last) in parts:
        if len(parts) == 1:
            # The fixed text is tokenised alone, so that its size is constant, as in a SavedModel.
            before, after = map(len, tokenizer.ids([text[:first].rstrip(), text[last:].lstrip()]))
            spans[kind].append((max(added + before, start_tokens), added + len(own) - after))
        else:
            start, end = (added + count_tokens_before(encoding, character) for character in (first, last))
            spans[kind].append((start, end))
    common_length = added + len(os.path.commonprefix([own, ids[added:]]))
    return PromptParts(spans[REQUEST], spans[CONTEXT], spans[SYSTEM], where).within(common_length)


class _Tier(NamedTuple):
    """Spans that may be shortened together. The longest of them loses tokens first."""

    texts: list[Span]
    min_tokens: int  # the number of tokens that each span keeps at least


def _find_old_exchanges(parts: PromptParts) -> list[Span]:
    """An exchange runs from one request to the next, so that removing it leaves the chat well formed."""
    exchanges = itertools.pairwise(start for start, _ in parts.requests)
    systems = [start for start, _ in parts.systems]
    return [(start, end) for start, end in exchanges if not any(start <= each < end for each in systems)]


def _split_at_markers(tokenizer: Tokenizer, ids: list[int], parts: PromptParts) -> list[Span]:
    """Returns the spans of ordinary text between special tokens, split again where a request starts."""
    markers = np.flatnonzero(np.isin(ids, list(tokenizer.backend.get_added_tokens_decoder()))).tolist()
    requests = [start for start, _ in parts.requests]
    edges = sorted({0, len(ids), *markers, *(marker + 1 for marker in markers), *requests})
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
    contexts_and_request = contexts + parts.requests[-1:]

    def list_tiers(size: int) -> Iterator[_Tier]:
        min_tokens = max(1, size // 8)
        yield _Tier(contexts, 0)
        yield _Tier(contexts_and_request, min_tokens)
        yield _Tier(contexts_and_request + parts.systems, min_tokens)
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
