"""Finds a prompt's system text, requests and contexts among its tokens.

The prompt is written a second time with marks round each of them, so no template needs to be understood.
"""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from trainer.data.formats.chat import Conversation, Message
from trainer.data.formats.texts import CLOSE, CONTEXT, REQUEST, SYSTEM, mark_text
from trainer.tokenization.blocks import count_tokens_before
from trainer.tokenization.tokenizer import Tokenizer

Span = tuple[int, int]

_MARK = re.compile(f"[{CONTEXT}-{CLOSE}]")
_KIND_OF_ROLE = {"user": REQUEST, "system": SYSTEM, "developer": SYSTEM}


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
        place = mark.start() - earlier_marks
        if mark[0] == CLOSE and opened:
            kind, start = opened
            parts.append((kind, (start, place)))
        opened = None if mark[0] == CLOSE else (mark[0], place)
    return _MARK.sub("", marked), parts


def locate_parts(tokenizer: Tokenizer, marked: str, ids: list[int], where: str) -> PromptParts:
    """`ids` are those of the unmarked prompt. Start tokens may come before them, and a target after."""
    text, parts = _read_marks(marked)
    (encoding,) = tokenizer.encode_with_offsets([text])
    own = encoding.ids
    start = tokenizer.frame[0]
    added = len(start) if ids[: len(start)] == start != own[: len(start)] else 0
    spans: dict[str, list[Span]] = {REQUEST: [], CONTEXT: [], SYSTEM: []}
    for kind, (first, last) in parts:
        if len(parts) == 1:
            # Tokenise the fixed text alone, so that its size is the same for every request, as in a
            # SavedModel.
            before, after = map(len, tokenizer.ids([text[:first].rstrip(), text[last:].lstrip()]))
            before = max(added + before, len(start) if ids[: len(start)] == start else 0)
            spans[kind].append((before, added + len(own) - after))
        else:
            spans[kind].append(
                (added + count_tokens_before(encoding, first), added + count_tokens_before(encoding, last))
            )
    agreeing = added + len(os.path.commonprefix([own, ids[added:]]))
    return PromptParts(spans[REQUEST], spans[CONTEXT], spans[SYSTEM], where).within(agreeing)
