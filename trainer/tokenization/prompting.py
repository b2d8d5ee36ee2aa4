"""A decoder's rows as tokens: prompts to answer, and passages to learn."""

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
from trainer.tokenization.loss_masks import Passage
from trainer.tokenization.prompt_parts import PromptParts
from trainer.tokenization.tokenizer import Encoder

_FEWEST_CHARACTERS = 2**17
_MOST_CHARACTERS_A_TOKEN = 16


def _clip_text(text: str, tokens: int) -> str:
    """Tokenising takes some 200 bytes a character, so a huge text first loses what no cut would keep."""
    each_end = max(_FEWEST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * tokens)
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
    """The turns before the first learnt reply to a user. An assistant's greeting is no such reply."""
    roles = [message["role"] for message in conversation.messages]
    asked = roles.index("user") if "user" in roles else 0
    replies = (place for place, is_learnt in enumerate(conversation.learnt) if is_learnt and place > asked)
    return conversation.first(next(replies, len(roles)))


@dataclass(frozen=True)
class Prompter:
    encoder: Encoder
    template: Template

    def _locate_parts(self, row: rows.TextRow, ids: list[int]) -> PromptParts:
        if isinstance(row.target, Conversation):
            conversation = prompt_parts.mark_conversation(row.target)
            marked = self.template.prompt_text(conversation, row.where, Split("predict", ""))
        elif isinstance(row.text, ComposedText):
            marked = row.text.marked
        else:
            return loss_masks.as_one_request(self.encoder, ids, row.where)
        return prompt_parts.locate_parts(self.encoder, marked, ids, row.where)

    def encode_prompts(self, records: list[rows.TextRow], split: Split) -> list[list[int]]:
        """Uncut. Conversations and plain prompts may be mixed."""
        texts = [rows.shown(record.text) for record in records]
        return [
            self.template.prompt(record.target, record.where, split)
            if isinstance(record.target, Conversation)
            else ids
            for record, ids in zip(records, loss_masks.of_prompts(self.encoder, texts), strict=True)
        ]

    def choose_tokens(self, row: rows.TextRow, ids: list[int], room: int, limit: int) -> np.ndarray:
        return truncation.choose_tokens(self.encoder, ids, self._locate_parts(row, ids), room, limit)

    def cut_prompt(self, row: rows.TextRow, ids: list[int], room: int, limit: int) -> list[int]:
        """A prompt within the limit stays whole. Any other is cut to `room`."""
        if len(ids) <= limit:
            return ids
        return list(itertools.compress(ids, self.choose_tokens(row, ids, room, limit)))

    def encode_passages(self, records: list[rows.TextRow], split: Split) -> list[Passage]:
        """Uncut. Those that are too long know their prompt's parts."""
        if isinstance(records[0].target, Conversation):
            whole = [self.template.passage(record.target, record.where, split) for record in records]
        else:
            prompts = [rows.shown(record.text) for record in records]
            whole = loss_masks.of_targets(self.encoder, prompts, [record.target for record in records])
        return list(map(self._with_parts, records, whole))

    def _with_parts(self, row: rows.TextRow, passage: Passage) -> Passage:
        if len(passage.ids) <= self.encoder.max_length or not any(passage.learnt):
            return passage
        if isinstance(row.target, Conversation):
            # The reply stays, since a template is given a prompt without its final reply.
            reply = row.target.learnt.index(True, 1)
            row = row._replace(target=row.target.first(reply + 1))
        return passage._replace(parts=self._locate_parts(row, passage.ids))
