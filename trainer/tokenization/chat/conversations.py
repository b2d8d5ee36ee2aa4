"""Conversations as prompts and as training examples, written out by a chat template."""

import functools
from dataclasses import replace
from typing import Any

from trainer.data.formats.chat import THOUGHT_KEYS, Conversation, check_template_kwargs, said, thoughts_of
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.tokenization import loss_masks
from trainer.tokenization.chat.reply_spans import ReplyFinder, split_closing
from trainer.tokenization.chat.template import PROBE, Renderer
from trainer.tokenization.chat.template_forms import TemplateForms
from trainer.tokenization.tokenizer import Encoder

# If a template leaves out one of these, the example is another one. Other fields are only counted.
_ESSENTIAL_FIELDS = ("content", "tool_calls")
_ESSENTIAL_VARIABLES = ("tools", "documents")


class Template:
    """`variables` are given with every conversation. `date` is YYYY-MM-DD, or None for today."""

    def __init__(
        self, encoder: Encoder, variables: dict[str, Any] | None = None, date: str | None = None
    ) -> None:
        self.encoder = encoder
        self.variables = check_template_kwargs(variables or {}, "Data.chat_template_kwargs")
        self.renderer = Renderer(encoder.tokenizer, self.variables, date)
        self._forms = TemplateForms(self.renderer)
        self._writes: dict[Any, bool] = {}  # a field of a kind of turn is tried once

    @functools.cached_property
    def _after_reply(self) -> tuple[str, str]:
        """What the template closes the last reply with, and any prompt that it adds unasked."""
        text = self.renderer.try_render(said("user", "Hello").then(said("assistant", PROBE)))
        return split_closing(text.partition(PROBE)[2])

    @functools.cached_property
    def end_id(self) -> int | None:
        """The token that ends a reply. It need not be the tokenizer's end token."""
        closing, _ = self._after_reply
        (ids,) = self.encoder.ids([closing])
        if self.encoder.end_id in ids:
            return self.encoder.end_id
        added = self.encoder.backend.get_added_tokens_decoder()
        markers = [each for each in ids if each in added and added[each].content.strip()]
        markers = [each for each in markers if each != self.encoder.tokenizer.unk_token_id]
        return markers[-1] if markers else None

    def wrote(self, prompt: str) -> bool:
        """Whether the user has applied the template already: the prompt ends as the template's do."""
        text = self.renderer.try_render(said("user", PROBE), prompting=True)
        ending = text.partition(PROBE)[2].strip()
        return bool(ending) and ending in prompt

    # What the template leaves out.

    def _writes_variable(self, conversation: Conversation, name: str, text: str, prompting: bool) -> bool:
        if name not in _ESSENTIAL_VARIABLES:
            return self.renderer.mentions(name)  # A switch may make no difference to this conversation.
        if name not in self._writes:
            others = {key: value for key, value in conversation.variables.items() if key != name}
            without = replace(conversation, variables=others)
            self._writes[name] = self.renderer.try_render(without, prompting) != text
        return self._writes[name]

    def _writes_field(
        self, conversation: Conversation, place: int, key: str, text: str, prompting: bool
    ) -> bool:
        message = conversation.messages[place]
        kind = (message["role"], place == 0, tuple(name for name in message if message[name]), key, prompting)
        # A template may write one turn and skip its like, as R1's keeps only the last system turn.
        is_doubtful = key == "content" and message[key].strip() not in text
        if is_doubtful or kind not in self._writes:
            changed = {name: value for name, value in message.items() if name != key}
            changed.setdefault("content", PROBE)
            without = conversation.with_message(place, changed)
            self._writes[kind] = self.renderer.try_render(without, prompting) != text
        return self._writes[kind]

    def _find_left_out(self, conversation: Conversation, text: str, prompting: bool) -> dict[str, str]:
        """The fields that make no difference to the text, each with words for it."""
        left_out = {}
        for name in conversation.variables:
            if not self._writes_variable(conversation, name, text, prompting):
                left_out[name] = f'"{name}"'
        for place, message in enumerate(conversation.messages):
            # A learnt thought is checked with its reply. One in a prompt is the template's to keep or not.
            is_kept = all(thought.strip() in text for thought in thoughts_of(message))
            if not is_kept and not conversation.learnt[place]:
                left_out["thoughts in the prompt"] = "thoughts in the prompt"
            keys = [
                key
                for key in message
                if key not in ("role", *THOUGHT_KEYS) and message[key] not in ("", None)
            ]
            for key in keys:
                if not self._writes_field(conversation, place, key, text, prompting):
                    left_out[key] = f'the "{key}" of {message["role"]} turns'
        return left_out

    def _render_whole(self, conversation: Conversation, where: str, split: Split, prompting: bool) -> str:
        """The text, once it is known to hold all that the record does."""
        text = self.renderer.render(conversation, where, prompting)
        left_out = self._find_left_out(conversation, text, prompting)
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

    # Prompts and examples.

    def prompt_text(self, conversation: Conversation, where: str, split: Split) -> str:
        """The conversation up to the assistant's next turn. A final reply is left out."""
        if conversation.messages[-1]["role"] == "assistant":
            conversation = conversation.first(len(conversation.messages) - 1)
        if not conversation.messages:
            raise UserError(f"{where} has a reply, but no turn before it to answer. Add the request.")
        return self._render_whole(self._forms.adapt(conversation.unlearnt()), where, split, prompting=True)

    def prompt(self, conversation: Conversation, where: str, split: Split) -> list[int]:
        return self.encoder.ids([self.prompt_text(conversation, where, split)])[0]

    def passage(self, conversation: Conversation, where: str, split: Split) -> loss_masks.Passage:
        conversation = self._forms.adapt(conversation)
        whole = self._render_whole(conversation, where, split, prompting=False)
        if not any(message["role"] == "assistant" for message in conversation.messages[1:]):
            raise UserError(f"{where} has no assistant reply to learn from.")
        closing, unasked_prompt = self._after_reply
        text, spans = ReplyFinder(self.renderer, conversation, whole, unasked_prompt, where).find_learnt()
        (encoding,) = self.encoder.located([text])
        passage = loss_masks.of_spans(encoding, spans, text)
        if self.end_id is not None or not conversation.learnt[-1]:
            return passage
        # The template has no token that ends a reply, and without one the model would not learn to stop.
        if closing.strip():
            split.notice(
                f"The chat template ends a reply with {closing.strip()!r}, which is no token of this model. "
                "The model will write that text, and then its own end token."
            )
        return passage._replace(ids=[*passage.ids, self.encoder.end_id], learnt=[*passage.learnt, True])
