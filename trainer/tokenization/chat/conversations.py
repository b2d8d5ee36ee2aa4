"""Tokenises conversations with a chat template: as prompts, and with an assistant-only loss mask for SFT."""

import functools
from dataclasses import replace
from typing import Any

from trainer.data.formats.chat import (
    THOUGHT_KEYS,
    Conversation,
    check_template_kwargs,
    list_reasoning,
    make_turn,
)
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.tokenization.chat.assistant_spans import AssistantSpanFinder, split_closing
from trainer.tokenization.chat.template import PROBE, Renderer
from trainer.tokenization.chat.template_forms import MessageAdapter
from trainer.tokenization.loss_masks import MaskedSequence, mask_spans
from trainer.tokenization.tokenizer import Tokenizer

# It is an error if the template drops one of these. Any other dropped field is only counted.
_ESSENTIAL_FIELDS = ("content", "tool_calls")
_ESSENTIAL_VARIABLES = ("tools", "documents")


class ChatTemplate:
    """`variables` go to the template with every conversation. `date` is YYYY-MM-DD, or None for today."""

    def __init__(
        self, tokenizer: Tokenizer, variables: dict[str, Any] | None = None, date: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.variables = check_template_kwargs(variables or {}, "Data.chat_template_kwargs")
        self.renderer = Renderer(tokenizer.tokenizer, self.variables, date)
        self._adapter = MessageAdapter(self.renderer)
        self._writes: dict[Any, bool] = {}  # caches whether the template writes a field or a variable

    @functools.cached_property
    def _after_reply(self) -> tuple[str, str]:
        """The text that closes the last reply, and any generation prompt that the template adds unasked."""
        text = self.renderer.try_render(make_turn("user", "Hello").then(make_turn("assistant", PROBE)))
        return split_closing(text.partition(PROBE)[2])

    @functools.cached_property
    def end_id(self) -> int | None:
        """The token that ends a reply. It need not be the tokenizer's end token."""
        closing, _ = self._after_reply
        (ids,) = self.tokenizer.ids([closing])
        if self.tokenizer.end_id in ids:
            return self.tokenizer.end_id
        added = self.tokenizer.backend.get_added_tokens_decoder()
        markers = [each for each in ids if each in added and added[each].content.strip()]
        markers = [each for each in markers if each != self.tokenizer.tokenizer.unk_token_id]
        return markers[-1] if markers else None

    def is_applied_to(self, prompt: str) -> bool:
        """Whether the user has applied the template already, judging by its generation prompt."""
        text = self.renderer.try_render(make_turn("user", PROBE), as_prompt=True)
        ending = text.partition(PROBE)[2].strip()
        return bool(ending) and ending in prompt

    def _writes_variable(self, conversation: Conversation, name: str, text: str, as_prompt: bool) -> bool:
        if name not in _ESSENTIAL_VARIABLES:
            return self.renderer.mentions(name)  # A flag may be used, yet not change this conversation.
        if name not in self._writes:
            others = {key: value for key, value in conversation.variables.items() if key != name}
            without = replace(conversation, variables=others)
            self._writes[name] = self.renderer.try_render(without, as_prompt) != text
        return self._writes[name]

    def _writes_field(
        self, conversation: Conversation, index: int, key: str, text: str, as_prompt: bool
    ) -> bool:
        message = conversation.messages[index]
        kind = (message["role"], index == 0, tuple(name for name in message if message[name]), key, as_prompt)
        # A template may write one turn and skip a similar one. R1's keeps only the last system turn.
        is_doubtful = key == "content" and message[key].strip() not in text
        if is_doubtful or kind not in self._writes:
            changed = {name: value for name, value in message.items() if name != key}
            changed.setdefault("content", PROBE)
            without = conversation.with_message(index, changed)
            self._writes[kind] = self.renderer.try_render(without, as_prompt) != text
        return self._writes[kind]

    def _find_left_out(self, conversation: Conversation, text: str, as_prompt: bool) -> dict[str, str]:
        """Finds the fields that do not affect the rendered text. Maps each to its wording in a message."""
        left_out = {}
        for name in conversation.variables:
            if not self._writes_variable(conversation, name, text, as_prompt):
                left_out[name] = f'"{name}"'
        for index, message in enumerate(conversation.messages):
            # Reasoning in a trained reply is checked later. In a prompt, the template is free to drop it.
            is_kept = all(thought.strip() in text for thought in list_reasoning(message))
            if not is_kept and not conversation.loss_mask[index]:
                left_out["thoughts in the prompt"] = "thoughts in the prompt"
            for key, value in message.items():
                is_checked = key not in ("role", *THOUGHT_KEYS) and value not in ("", None)
                if is_checked and not self._writes_field(conversation, index, key, text, as_prompt):
                    left_out[key] = f'the "{key}" of {message["role"]} turns'
        return left_out

    def _render_checked(self, conversation: Conversation, where: str, split: Split, as_prompt: bool) -> str:
        """Renders the conversation, and reports any field that the template drops."""
        text = self.renderer.render(conversation, where, as_prompt)
        left_out = self._find_left_out(conversation, text, as_prompt)
        essential = (*_ESSENTIAL_FIELDS, *_ESSENTIAL_VARIABLES)
        if lost := [words for key, words in left_out.items() if key in essential]:
            raise UserError(
                f"{where}: the model's chat template leaves out {' and '.join(lost)}. "
                "Give a template that has a place for that in Data.chat_template, or remove it from the file."
            )
        if left_out:
            split.remarks[f"with fields that the chat template leaves out ({', '.join(left_out)})"] += 1
        for name in self.variables:
            if not self.renderer.mentions(name):
                split.notice(
                    f'The chat template does not use "{name}", which Data.chat_template_kwargs sets.'
                )
        return text

    def prompt_text(self, conversation: Conversation, where: str, split: Split) -> str:
        """Renders the conversation with a generation prompt. A final assistant reply is left out."""
        if conversation.messages[-1]["role"] == "assistant":
            conversation = conversation.first(len(conversation.messages) - 1)
        if not conversation.messages:
            raise UserError(f"{where} has a reply, but no turn before it to answer. Add the request.")
        adapted = self._adapter.adapt(conversation.without_loss())
        return self._render_checked(adapted, where, split, as_prompt=True)

    def encode_with_loss_mask(self, conversation: Conversation, where: str, split: Split) -> MaskedSequence:
        """Tokenises a conversation for SFT, with a loss mask that covers only the assistant's replies."""
        conversation = self._adapter.adapt(conversation)
        whole = self._render_checked(conversation, where, split, as_prompt=False)
        if not any(message["role"] == "assistant" for message in conversation.messages[1:]):
            raise UserError(f"{where} has no assistant reply to learn from.")
        closing, unasked_prompt = self._after_reply
        finder = AssistantSpanFinder(self.renderer, conversation, whole, unasked_prompt, where)
        text, spans = finder.find_spans()
        (encoding,) = self.tokenizer.encode_with_offsets([text])
        sequence = mask_spans(encoding, spans, text)
        if self.end_id is not None or not conversation.loss_mask[-1]:
            return sequence
        # The template has no token that ends a reply, and without one the model would not learn to stop.
        if closing.strip():
            split.notice(
                f"The chat template ends a reply with {closing.strip()!r}, which is no token of this model. "
                "The model will write that text, and then its own end token."
            )
        ids = [*sequence.ids, self.tokenizer.end_id]
        return sequence._replace(ids=ids, loss_mask=[*sequence.loss_mask, True])
