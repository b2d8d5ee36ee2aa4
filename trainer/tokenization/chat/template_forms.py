"""Converts tool calls, reasoning and system turns to the form that a chat template expects.

Templates do not declare that form, so it is found by rendering small probe conversations.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainer.data.formats import chat
from trainer.data.formats.chat import THOUGHT_KEYS, Conversation, Message, list_reasoning, make_turn
from trainer.tokenization.chat.template import HIDDEN_THOUGHT_END, PROBE, Renderer


def _convert_arguments(call: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _convert_arguments(call["function"], convert)}
    return call | {"arguments": convert(call["arguments"])} if "arguments" in call else call


def _write_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def _hide_thought(message: Message) -> Message:
    return message | {"content": message["content"].replace("</think>", HIDDEN_THOUGHT_END)}


class MessageAdapter:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer

    def _probe(self, **reply: Any) -> str:
        answer = Conversation([{"role": "assistant"} | reply], [True])
        return self.renderer.try_render(make_turn("user", "Hello").then(answer))

    def _probe_call(self, as_text: bool, **reply: Any) -> str:
        arguments = json.dumps({"words": PROBE}) if as_text else {"words": PROBE}
        call = {"id": "123456789", "type": "function", "function": {"name": "say", "arguments": arguments}}
        return self._probe(tool_calls=[call], **reply)

    @functools.cached_property
    def _empty_content(self) -> Message:
        """The content for a reply that only calls tools. DeepSeek's templates need it to be null."""
        for content in ("", None):
            if any(PROBE in self._probe_call(as_text, content=content) for as_text in (False, True)):
                return {"content": content}
        return {"content": ""}

    @functools.cached_property
    def _convert_for_template(self) -> Callable[[Any], Any]:
        """OpenAI stores a call's arguments as JSON in a string, which most templates would quote again."""
        takes_text = json.dumps({"words": PROBE}) in self._probe_call(True, **self._empty_content)
        takes_records = PROBE in self._probe_call(False, **self._empty_content)
        if not takes_text:
            return chat.parse_json
        return (lambda arguments: arguments) if takes_records else _write_json

    def _adapt_calls(self, message: Message) -> Message:
        calls = [_convert_arguments(call, self._convert_for_template) for call in message["tool_calls"]]
        return message | {"tool_calls": calls} | ({} if message["content"] else self._empty_content)

    @functools.cached_property
    def _cuts_thoughts(self) -> bool:
        """Whether the template strips <think> blocks from replies, as those of the R1 distillations do."""
        reply = {"content": f"<think>\n{PROBE}\n</think>\n\nHello"}
        if PROBE in self._probe(**reply):
            return False
        # If the template writes a </think> of its own, the reply's reasoning cannot be put back.
        uncut = self._probe(**_hide_thought(reply))
        return PROBE in uncut and uncut.count("</think>") == 1

    @functools.cached_property
    def _thinks_in_content(self) -> bool:
        """Whether the model knows <think>, though its template reads no field for a thought."""
        if not self.renderer.mentions("think>"):
            return False
        if PROBE in self._probe(content="Hello", **dict.fromkeys(THOUGHT_KEYS, PROBE)):
            return False
        return "think>" not in self._probe(content="Hello")

    def _adapt_thought(self, message: Message) -> Message:
        thoughts = list_reasoning(message)
        if len(thoughts) == 1 and "</think>" not in message["content"] and self._thinks_in_content:
            content = f"<think>\n{thoughts[0].strip()}\n</think>\n\n{message['content']}"
            message = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
            message["content"] = content
        if "</think>" in message["content"] and self._cuts_thoughts:
            message = _hide_thought(message)
        return message

    @functools.cached_property
    def _system_separator(self) -> str | None:
        """Some of Mistral's templates write the system turn into the last request, until that is answered.

        This is what they put between the two. It is None for any other template.
        """
        asked = make_turn("system", PROBE).then(make_turn("user", "Hello"))
        if PROBE in self.renderer.try_render(asked.then(make_turn("assistant", "Hi"))):
            return None
        after_system = self.renderer.try_render(asked, as_prompt=True).partition(PROBE)[2]
        separator, found, _ = after_system.partition("Hello")
        return separator if found and not separator.strip() else None

    def _adapt_system(self, conversation: Conversation) -> Conversation:
        roles = [message["role"] for message in conversation.messages]
        is_answered = "user" in roles and roles[-1] != "user"
        if roles[0] != "system" or not is_answered or self._system_separator is None:
            return conversation
        index = max(index for index, role in enumerate(roles) if role == "user")
        request = conversation.messages[index]
        content = conversation.messages[0]["content"] + self._system_separator + request["content"]
        return conversation.with_message(index, request | {"content": content}).after(1)

    def adapt(self, conversation: Conversation) -> Conversation:
        conversation = self._adapt_system(conversation)
        messages = []
        for message, has_loss in zip(conversation.messages, conversation.loss_mask, strict=True):
            if has_loss:
                message = self._adapt_thought(message)
            if message.get("tool_calls"):
                message = self._adapt_calls(message)
            messages.append(message)
        return replace(conversation, messages=messages)
