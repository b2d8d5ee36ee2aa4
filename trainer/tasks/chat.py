"""Conversations, written out by the tokenizer's chat template."""

import contextlib
import functools
import json
from dataclasses import replace
from typing import Any

import jinja2

from trainer.errors import UserError
from trainer.tasks import passages
from trainer.tasks.encoding import Encoder
from trainer.tasks.split import Split
from trainer.tasks.turns import Conversation, Message, said

_PROBE = "Some other words"
# If a template leaves out one of these, the example is another one. A turn's other fields are only counted.
_ESSENTIAL = ("content", "tool_calls")
_ESSENTIAL_TO_LEARN = (*_ESSENTIAL, "reasoning", "reasoning_content", "thinking")


def _with_message(conversation: Conversation, place: int, message: Message) -> Conversation:
    messages = list(conversation.messages)
    messages[place] = message
    return replace(conversation, messages=messages)


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_parsed_arguments(call["function"])}
    if isinstance(call.get("arguments"), str):
        with contextlib.suppress(ValueError, RecursionError):
            return call | {"arguments": json.loads(call["arguments"])}
    return call


class Template:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._writes: dict[Any, bool] = {}  # a field of a kind of turn is tried once

    def _written(self, conversation: Conversation, where: str, prompting: bool = False) -> str:
        tokenizer = self.encoder.tokenizer
        if not tokenizer.chat_template:
            raise UserError(
                f"{where} holds messages or conversations, but the model's tokenizer has no chat template. "
                "Use an instruction-tuned checkpoint, or prompt and target columns."
            )
        try:
            return tokenizer.apply_chat_template(
                conversation.messages,
                tokenize=False,
                add_generation_prompt=prompting,
                **conversation.variables,
            )
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            given = "".join(f" and {name}" for name in conversation.variables)
            raise UserError(f"{where}: the chat template refuses these messages{given}: {error}") from error

    def _tried(self, conversation: Conversation, prompting: bool = False) -> str | None:
        try:
            return self._written(conversation, "", prompting)
        except UserError:
            return None

    @functools.cached_property
    def end_id(self) -> int | None:
        """The token that ends a reply. It need not be the tokenizer's end token."""
        text = self._tried(said("user", "Hello").then(said("assistant", _PROBE))) or ""
        (ids,) = self.encoder.ids([text.partition(_PROBE)[2]])
        if self.encoder.end_id in ids:
            return self.encoder.end_id
        added = self.encoder.backend.get_added_tokens_decoder()
        markers = [each for each in ids if each in added and added[each].content.strip()]
        markers = [each for each in markers if each != self.encoder.tokenizer.unk_token_id]
        return markers[-1] if markers else None

    def wrote(self, prompt: str) -> bool:
        """Whether the user has applied the template already: the prompt ends as the template's do."""
        text = self._tried(said("user", _PROBE), prompting=True) or ""
        ending = text.partition(_PROBE)[2].strip()
        return bool(ending) and ending in prompt

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """OpenAI stores a call's arguments as JSON in a string, which most templates would quote again."""
        arguments = json.dumps({"words": _PROBE})
        call = {"id": "123456789", "type": "function", "function": {"name": "say", "arguments": arguments}}
        reply = Conversation([{"role": "assistant", "content": "", "tool_calls": [call]}], [True])
        return arguments in (self._tried(said("user", "Hello").then(reply)) or "")

    def _adapted(self, conversation: Conversation) -> Conversation:
        for place, message in enumerate(conversation.messages):
            if message.get("tool_calls") and not self._takes_arguments_as_text:
                calls = [_with_parsed_arguments(call) for call in message["tool_calls"]]
                conversation = _with_message(conversation, place, message | {"tool_calls": calls})
        return conversation

    def _left_out(self, conversation: Conversation, text: str, prompting: bool) -> dict[str, str]:
        """The fields that make no difference to the text, each with words for it."""
        left_out = {}
        for name in conversation.variables:
            if name not in self._writes:
                others = {key: value for key, value in conversation.variables.items() if key != name}
                self._writes[name] = self._tried(replace(conversation, variables=others), prompting) != text
            if not self._writes[name]:
                left_out[name] = f'"{name}"'
        for place, message in enumerate(conversation.messages):
            fields = tuple(key for key, value in message.items() if key != "role" and value != "")
            for key in fields:
                kind = (message["role"], place == 0, fields, key)
                if kind not in self._writes:
                    changed = {name: value for name, value in message.items() if name != key}
                    changed.setdefault("content", _PROBE)
                    without = _with_message(conversation, place, changed)
                    self._writes[kind] = self._tried(without, prompting) != text
                if not self._writes[kind]:
                    left_out[key] = f'the "{key}" of {message["role"]} turns'
        return left_out

    def _whole(self, conversation: Conversation, where: str, split: Split) -> str:
        """The text, once it is known to hold all that the record does."""
        prompting = not split.labelled
        text = self._written(conversation, where, prompting)
        left_out = self._left_out(conversation, text, prompting)
        essential = (*conversation.variables, *(_ESSENTIAL if prompting else _ESSENTIAL_TO_LEARN))
        if lost := [words for key, words in left_out.items() if key in essential]:
            raise UserError(
                f"{where}: the model's chat template leaves out {' and '.join(lost)}. "
                "Use a checkpoint whose template has a place for that, or remove it from the file."
            )
        if left_out:
            split.remarks[f"with fields that the chat template leaves out ({', '.join(left_out)})"] += 1
        return text

    def prompt_text(self, conversation: Conversation, where: str, split: Split) -> str:
        """The conversation up to the assistant's next turn. A final reply is left out."""
        if conversation.messages[-1]["role"] == "assistant":
            conversation = conversation.first(len(conversation.messages) - 1)
        return self._whole(self._adapted(conversation), where, split)

    def prompt(self, conversation: Conversation, where: str, split: Split) -> list[int]:
        return self.encoder.ids([self.prompt_text(conversation, where, split)])[0]

    def _reply(self, conversation: Conversation, place: int, whole: str, where: str) -> tuple[int, int]:
        """Where in the whole text this reply starts and ends."""
        before = self._written(conversation.first(place), where, prompting=True)
        through = self._written(conversation.first(place + 1), where)
        if whole.startswith(through) and through.startswith(before):
            return len(before), len(through)
        # Qwen3's gives an empty thought to the last reply alone. An earlier one runs to its end token.
        if whole.startswith(before) and self.end_id is not None:
            end = self.encoder.backend.id_to_token(self.end_id)
            reply, found, _ = whole[len(before) :].partition(end)
            if found and reply.strip() == conversation.messages[place]["content"].strip():
                return len(before), len(before) + len(reply) + len(end)
        raise UserError(
            f"{where}: this chat template rewrites earlier turns, so the assistant's part cannot be "
            "told apart. Use prompt and target columns."
        )

    def passage(self, conversation: Conversation, where: str, split: Split) -> passages.Passage:
        conversation = self._adapted(conversation)
        whole = self._whole(conversation, where, split)
        if not any(message["role"] == "assistant" for message in conversation.messages[1:]):
            raise UserError(f"{where} has no assistant reply to learn from.")
        if self.end_id is None:
            split.notice(
                "The chat template ends a reply with no end token, so the model will not learn to stop. "
                "Add one to the template, in a copy of the model."
            )
        # A template cannot write the opening of a reply that nothing comes before.
        places = [place for place, is_learnt in enumerate(conversation.learnt) if is_learnt and place]
        replies = [self._reply(conversation, place, whole, where) for place in places]
        (encoding,) = self.encoder.located([whole])
        return passages.of_spans(encoding, replies, whole)
