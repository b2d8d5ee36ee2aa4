"""Separates a pair's prompt from its replies. Data sets store it apart, within the replies, or both."""

import os
from collections.abc import Sequence
from typing import Any

import regex

from trainer.data.formats.chat import Conversation, Message

# Searches from the end. Chinese, Japanese, Thai and their neighbours put no spaces between words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LAST_WORD = regex.compile(rf"(?rV1) ?[\w--[{_UNSPACED}]]*")
# Two replies may start with a shorter prompt by chance, as they do with "Hello".
_LEAST_BYTES_OF_A_SURE_REPEAT = 16


def find_shared_start(one: str, other: str) -> str:
    """The common prefix, cut back to a word boundary. A space there stays with the replies."""
    shared = os.path.commonprefix([one, other])
    return shared[: _LAST_WORD.match(shared).start()]


def starts_replies(prompt: str, replies: Sequence[str]) -> bool:
    """Whether both replies start with the prompt. If only one does, the echo is part of that reply."""
    return bool(prompt.strip()) and all(reply.lstrip().startswith(prompt.strip()) for reply in replies)


def is_in_shared_start(prompt: str, replies: Sequence[str]) -> bool:
    """As `starts_replies`, but the replies may frame the prompt, as in "Human: ... Assistant:"."""
    return bool(prompt.strip()) and prompt.strip() in os.path.commonprefix(list(replies))


def split_texts(prompt: str, replies: Sequence[str], always_repeated: bool) -> tuple[str, list[str]]:
    """The prompt, and the replies without it. `always_repeated` says that the file's replies hold theirs."""
    is_sure = always_repeated or len(prompt.strip().encode(errors="replace")) >= _LEAST_BYTES_OF_A_SURE_REPEAT
    if is_sure and starts_replies(prompt, replies):
        if not all(reply.startswith(prompt) for reply in replies):
            # The replies are spaced otherwise than the column, and they are the texts that were judged.
            indent = replies[0].removesuffix(replies[0].lstrip())
            return indent + prompt.strip(), [reply.lstrip().removeprefix(prompt.strip()) for reply in replies]
    elif always_repeated and is_in_shared_start(prompt, replies):
        prompt = find_shared_start(*replies)
    else:
        return prompt, list(replies)
    return prompt, [reply.removeprefix(prompt) for reply in replies]


def _identify_turn(message: Message) -> tuple[Any, ...]:
    return message["role"], message["content"].strip(), message.get("tool_calls")


def join_turns(prompt: Conversation, reply: Conversation) -> Conversation:
    """The whole conversation. The reply may start by repeating the prompt, or its last turns."""
    asked = [_identify_turn(message) for message in prompt.messages]
    answered = [_identify_turn(message) for message in reply.messages]
    if reply.messages[0]["role"] == "system" and answered[1:]:
        # The system turn stays first, whether or not the prompt has it too.
        if prompt.messages[0]["role"] != "system":
            return reply.first(1).then(join_turns(prompt, reply.after(1)))
        if answered[0] == asked[0] and asked[1:]:
            return reply.first(1).then(join_turns(prompt.after(1), reply.after(1)))
    for count in range(min(len(asked), len(answered)), 0, -1):
        # A reply that only says again what the assistant said last is still a reply.
        has_request = any(role != "assistant" for role, *_ in answered[:count])
        if has_request and asked[-count:] == answered[:count]:
            return prompt.unlearnt().then(reply.after(count))
    # The prompt may also be only the last request of a whole conversation.
    for start in range(len(answered) - len(asked), 0, -1):
        if reply.messages[0]["role"] != "assistant" and answered[start : start + len(asked)] == asked:
            return reply.first(start + len(asked)).unlearnt().then(reply.after(start + len(asked)))
    return prompt.unlearnt().then(reply)
