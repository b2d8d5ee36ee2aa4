"""Finds the assistant's replies in a rendered chat. Their spans become the assistant-only loss mask.

A reply starts where the prompt for it ends, and ends where the conversation would if it were the last turn.
Reasoning templates write a turn differently once others follow it, so those shorter texts need not be
prefixes of the whole. They are then aligned at an anchor: the end of a turn's own words, which is found by
rendering again with a marker there.
"""

import os
import re
from typing import NamedTuple

from trainer.data.formats.chat import Conversation, Message, list_reasoning
from trainer.errors import UserError
from trainer.tokenization.chat.template import HIDDEN_THOUGHT_END, Renderer
from trainer.tokenization.truncation import Span

_MARKER = "b52d80f6c3a74e19"
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_TAG_WITH_LINE_BREAKS = re.compile(rf"(?:{_TAG.pattern})\n*")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]{0,40}\Z")


class _Rendered(NamedTuple):
    conversation: Conversation
    text: str
    as_prompt: bool = False


class _Start(NamedTuple):
    offset: int
    missing: int  # how many characters at the end of the generation prompt are absent from the text


class _Reply(NamedTuple):
    turn: int
    start: _Start
    end: int
    as_last: _Rendered  # the conversation up to and with this reply
    start_as_last: _Start


def _mark_end(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message | {"content": message["content"] + _MARKER}
    *others, last = message["tool_calls"]
    function = last["function"] if isinstance(last.get("function"), dict) else last
    marked = function | {"name": f"{function.get('name')}{_MARKER}"}
    return message | {"tool_calls": [*others, marked if function is last else last | {"function": marked}]}


def _count_shared(one: str, other: str) -> int:
    """Returns the length of the common prefix. It never ends inside a tag, as two tags may start alike."""
    shared = os.path.commonprefix([one, other])
    return len(shared if shared == other else _UNFINISHED_TAG.sub("", shared))


def _keeps_thought(text: str, message: Message) -> bool:
    """Whether a reply's text has its thought, which is in a field or between tags in its content."""
    content = (message["content"] or "").replace(HIDDEN_THOUGHT_END, "</think>")
    thoughts = [thought for thought in list_reasoning(message) if thought.strip() not in content]
    if not thoughts and not _TAG.search(content):
        return True
    squeezed = "".join(text.split())
    offset = 0
    for part in (part for whole in (*thoughts, content) for part in _TAG.split(whole)):
        words = "".join(part.split())
        offset = squeezed.find(words, offset)
        if offset < 0:
            return False
        offset += len(words)
    return True


def _keeps_all_thoughts(text: str, spans: list[Span], messages: list[Message]) -> bool:
    pairs = zip(spans, messages, strict=True)
    return all(_keeps_thought(text[start:end], message) for (start, end), message in pairs)


def split_closing(closing: str) -> tuple[str, str]:
    """Splits the text after the last reply into the end of that turn and any generation prompt.

    Llama 3's first template writes that prompt even when it is not asked for.
    """
    tag = _TAG.search(closing)
    if tag and "assistant" in closing[tag.end() :]:
        return closing[: tag.end()], closing[tag.end() :]
    return closing, ""


def _prefer_marked(text: str, span: Span, marked: list[Span], message: Message) -> Span:
    """Prefers the template's {% generation %} span, unless that omits the reply's reasoning or its end."""
    overlapping = [(start, end) for start, end in marked if start < span[1] and end > span[0]]
    if not overlapping:
        return span
    start, end = overlapping[0][0], overlapping[-1][1]
    is_whole = not text[end : span[1]].strip() and _keeps_thought(text[start:end], message)
    return (start, end) if is_whole else span


class AssistantSpanFinder:
    """`text` is the whole conversation's. `unasked_prompt` is the second part of `split_closing`."""

    def __init__(
        self, renderer: Renderer, conversation: Conversation, text: str, unasked_prompt: str, where: str
    ) -> None:
        self.unasked_prompt = unasked_prompt
        self.renderer = renderer
        self.full = _Rendered(conversation, text)
        self.where = where

    def _render_first(self, count: int, as_prompt: bool = False) -> _Rendered:
        if count == len(self.full.conversation.messages):
            return self.full
        conversation = self.full.conversation.first(count)
        return _Rendered(conversation, self.renderer.render(conversation, self.where, as_prompt), as_prompt)

    def _rewriting_error(self) -> UserError:
        return UserError(
            f"{self.where}: the chat template rewrites earlier turns, so the assistant's part cannot be "
            "told apart. Give another in Data.chat_template, or use prompt and target columns."
        )

    def _find_anchor(self, rendered: _Rendered, turn: int) -> int:
        marked = _mark_end(rendered.conversation.messages[turn])
        conversation = rendered.conversation.with_message(turn, marked)
        before, found, after = self.renderer.try_render(conversation, rendered.as_prompt).partition(_MARKER)
        if found and rendered.text.startswith(before):
            return len(before)
        # The marker may change what comes before it, as when it keeps trailing spaces from being trimmed.
        if found and rendered.text.endswith(after):
            return len(rendered.text) - len(after)
        raise self._rewriting_error()

    def _find_start(self, rendered: _Rendered, prompt: _Rendered) -> _Start:
        if rendered.text.startswith(prompt.text):
            return _Start(len(prompt.text), 0)
        previous = len(prompt.conversation.messages) - 1
        opening = prompt.text[self._find_anchor(prompt, previous) :]
        anchor = self._find_anchor(rendered, previous)
        shared = _count_shared(rendered.text[anchor : anchor + len(opening)], opening)
        return _Start(anchor + shared, len(opening) - shared)

    def _find_end(self, turn: int, as_last: _Rendered) -> int:
        closing = as_last.text[self._find_anchor(as_last, turn) :]
        anchor = self._find_anchor(self.full, turn)
        rest = self.full.text[anchor:]
        shared = _count_shared(rest[: len(closing)], closing)
        # gpt-oss ends the last reply with one tag, and earlier ones with another.
        ends_otherwise = closing.strip() and not rest[:shared].strip()
        if ends_otherwise and (tag := _TAG_WITH_LINE_BREAKS.match(rest, shared)):
            shared = tag.end()
        return anchor + shared

    def _find_reply(self, turn: int) -> _Reply:
        prompt = self._render_first(turn, as_prompt=True)
        as_last = self._render_first(turn + 1)
        start_as_last = self._find_start(as_last, prompt)
        start = start_as_last if as_last is self.full else self._find_start(self.full, prompt)
        own = as_last.text[start_as_last.offset :].removesuffix(self.unasked_prompt)
        is_unchanged = self.full.text.startswith(own, start.offset)
        end = start.offset + len(own) if is_unchanged else self._find_end(turn, as_last)
        if end < start.offset:
            raise self._rewriting_error()
        return _Reply(turn, start, end, as_last, start_as_last)

    def _write_each_as_last(self, replies: list[_Reply]) -> tuple[str, list[Span]]:
        """Rewrites the text so that each reply appears as the template writes it when it is the last turn."""
        text = ""
        spans = []
        copied = 0  # how much of the whole text has been used
        for turn, start, end, as_last, start_as_last in replies:
            # Both texts hold the prompt up to here.
            missing = max(start.missing, start_as_last.missing)
            text += self.full.text[copied : start.offset + start.missing - missing]
            opened = start_as_last.offset + start_as_last.missing - missing
            text += as_last.text[opened : start_as_last.offset]
            reply = as_last.text[start_as_last.offset : self._find_anchor(as_last, turn)]
            reply += self.full.text[self._find_anchor(self.full, turn) : end]
            spans.append((len(text), len(text) + len(reply)))
            text += reply
            copied = end
        return text + self.full.text[copied:], spans

    def find_spans(self) -> tuple[str, list[Span]]:
        """Returns the text to train on, and the character spans of the replies that have a loss."""
        conversation, text, _ = self.full
        # Skip a reply in the first turn, since a template cannot render an empty prompt for it.
        turns = [turn for turn, has_loss in enumerate(conversation.loss_mask) if has_loss and turn]
        messages = [conversation.messages[turn] for turn in turns]
        replies = [self._find_reply(turn) for turn in turns]
        spans = [(reply.start.offset, reply.end) for reply in replies]
        if _keeps_all_thoughts(text, spans, messages):
            marked = self.renderer.find_marked(conversation, self.where)
            pairs = zip(spans, messages, strict=True)
            return text, [_prefer_marked(text, span, marked, message) for span, message in pairs]
        # Qwen3's template, among others, removes the thoughts that come before the last request.
        text, spans = self._write_each_as_last(replies)
        if not _keeps_all_thoughts(text, spans, messages):
            raise UserError(
                f"{self.where}: the model's chat template leaves out a thought, which is a reply's "
                '"reasoning_content" or a tagged part of its content. Give a template that writes it in '
                "Data.chat_template, or remove it from the file."
            )
        return text, spans
