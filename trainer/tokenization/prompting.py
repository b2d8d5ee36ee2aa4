"""Tokenises a causal LM's rows: prompts for generation, and masked sequences for training."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from trainer.data.formats import rows
from trainer.data.formats.chat import Conversation
from trainer.data.formats.prompts import Prompt, PromptRow
from trainer.data.formats.texts import ComposedText
from trainer.data.split import Split
from trainer.tokenization import loss_masks, prompt_parts, truncation
from trainer.tokenization.chat.conversations import Template
from trainer.tokenization.loss_masks import MaskedSequence
from trainer.tokenization.prompt_parts import PromptParts
from trainer.tokenization.tokenizer import Tokenizer

_MIN_CHARACTERS = 2**17
_MAX_CHARACTERS_PER_TOKEN = 16


def _clip_text(text: str, tokens: int) -> str:
    """Drops the middle of a huge text that truncation would drop anyway, to save memory in tokenising."""
    each_end = max(_MIN_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * tokens)
    return text[:each_end] + text[-each_end:] if len(text) > 2 * each_end else text


def clip_prompt(row: PromptRow, tokens: int) -> PromptRow:
    given = row.prompt
    prompt = Prompt(
        _clip_text(rows.shown(given.request), tokens),
        _clip_text(given.system, tokens),
        _clip_text(given.context, tokens),
        given.variables,
    )
    return PromptRow(prompt, row.target and _clip_text(row.target, tokens), row.where)


def clip_conversation(row: rows.TextRow, tokens: int) -> rows.TextRow:
    messages = [
        message | {"content": _clip_text(message["content"], tokens)} if message.get("content") else message
        for message in row.target.messages
    ]
    return row._replace(target=replace(row.target, messages=messages))


def take_prompt(conversation: Conversation) -> Conversation:
    """Returns the turns before the first trained reply to a user, so an assistant's greeting is kept."""
    roles = [message["role"] for message in conversation.messages]
    asked = roles.index("user") if "user" in roles else 0
    replies = (place for place, has_loss in enumerate(conversation.learnt) if has_loss and place > asked)
    return conversation.first(next(replies, len(roles)))


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    template: Template

    def _locate_parts(self, row: rows.TextRow, ids: list[int]) -> PromptParts:
        if isinstance(row.target, Conversation):
            conversation = prompt_parts.mark_conversation(row.target)
            marked = self.template.prompt_text(conversation, row.where, Split("predict", ""))
        elif isinstance(row.text, ComposedText):
            marked = row.text.marked
        else:
            return loss_masks.plain_prompt_parts(self.tokenizer, ids, row.where)
        return prompt_parts.locate_parts(self.tokenizer, marked, ids, row.where)

    def encode_prompts(self, records: list[rows.TextRow], split: Split) -> list[list[int]]:
        """Does not truncate. The rows may mix conversations and plain prompts."""
        texts = [rows.shown(record.text) for record in records]
        return [
            self.template.prompt(record.target, record.where, split)
            if isinstance(record.target, Conversation)
            else ids
            for record, ids in zip(records, loss_masks.encode_prompts(self.tokenizer, texts), strict=True)
        ]

    def choose_tokens(self, row: rows.TextRow, ids: list[int], room: int, limit: int) -> np.ndarray:
        return truncation.choose_tokens(self.tokenizer, ids, self._locate_parts(row, ids), room, limit)

    def cut_prompt(self, row: rows.TextRow, ids: list[int], room: int, limit: int) -> list[int]:
        """A prompt within the limit stays whole. Any other is cut to `room`."""
        if len(ids) <= limit:
            return ids
        return list(itertools.compress(ids, self.choose_tokens(row, ids, room, limit)))

    def encode_passages(self, records: list[rows.TextRow], split: Split) -> list[MaskedSequence]:
        """Does not truncate, but gives each sequence that is too long the `parts` that truncation needs."""
        if isinstance(records[0].target, Conversation):
            whole = [self.template.passage(record.target, record.where, split) for record in records]
        else:
            prompts = [rows.shown(record.text) for record in records]
            whole = loss_masks.encode_completions(
                self.tokenizer, prompts, [record.target for record in records]
            )
        return list(map(self._add_prompt_parts, records, whole))

    def _add_prompt_parts(self, row: rows.TextRow, sequence: MaskedSequence) -> MaskedSequence:
        if len(sequence.ids) <= self.tokenizer.max_length or not any(sequence.learnt):
            return sequence
        if isinstance(row.target, Conversation):
            # Keep the reply here, because rendering a prompt removes the final reply.
            reply = row.target.learnt.index(True, 1)
            row = row._replace(target=row.target.first(reply + 1))
        return sequence._replace(parts=self._locate_parts(row, sequence.ids))
