"""Chooses the format of a causal LM's records: running text, prompts with targets, or chats."""

import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from trainer.config import Data
from trainer.data import readers
from trainer.data.formats import fields, rows
from trainer.data.formats import prompts as forms
from trainer.data.formats.chat import Conversation
from trainer.data.formats.prompts import Prompt, PromptRow
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub import generation_config
from trainer.tasks.base import Task
from trainer.tasks.language import GeneratingTask
from trainer.tokenization.chat.conversations import ChatTemplate
from trainer.tokenization.chat.template import replace_template

_MIN_CHARACTERS = 2**17
_MAX_CHARACTERS_PER_TOKEN = 16


def _clip_text(text: str, tokens: int) -> str:
    """Drops the middle of a huge text that truncation would drop anyway, to save memory in tokenising."""
    each_end = max(_MIN_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * tokens)
    return text[:each_end] + text[-each_end:] if len(text) > 2 * each_end else text


def _clip_prompt(row: PromptRow, tokens: int) -> PromptRow:
    given = row.prompt
    prompt = Prompt(
        _clip_text(rows.join_pair(given.request), tokens),
        _clip_text(given.system, tokens),
        _clip_text(given.context, tokens),
        given.variables,
    )
    return PromptRow(prompt, row.target and _clip_text(row.target, tokens), row.where)


def _clip_conversation(row: rows.TextRow, tokens: int) -> rows.TextRow:
    messages = [
        message | {"content": _clip_text(message["content"], tokens)} if message.get("content") else message
        for message in row.target.messages
    ]
    return row._replace(target=replace(row.target, messages=messages))


def take_prompt(conversation: Conversation) -> Conversation:
    """Returns the turns before the first trained reply to a user, so an assistant's greeting is kept."""
    roles = [message["role"] for message in conversation.messages]
    asked = roles.index("user") if "user" in roles else 0
    replies = (index for index, has_loss in enumerate(conversation.loss_mask) if has_loss and index > asked)
    return conversation.first(next(replies, len(roles)))


def identify_prompt(record: rows.TextRow) -> str:
    """A text that is equal for records with the same prompt."""
    if isinstance(record.target, Conversation):
        prompt = take_prompt(record.target)
        return json.dumps([prompt.messages, prompt.variables], ensure_ascii=False, default=str)
    return rows.join_pair(record.text) or repr(record.target)


class RecordFormat:
    """Reads records as the text that the model sees: as they are, under Alpaca's headings, or as a chat."""

    headed = False  # whether a bare request gets Alpaca's headings
    learns_chats = False
    learns_plain_prompts = False
    tuned_as_chat: bool | None = None  # None for a checkpoint that was not trained here

    def __init__(self, task: Task) -> None:
        self.task = task
        if self.data.chat_template:
            replace_template(task.source, self.data.chat_template)
        # Whether a prompt is a user's turn, and its target the reply. A scan reads this before `choose`.
        self.as_chat = bool(self.data.as_chat)

    @property
    def data(self) -> Data:
        return self.task.config.data

    def scan(self, found: fields.Fields | None, split: Split) -> dict[str, bool]:
        """What `choose` needs to know of a file that has these columns."""
        has_targets = isinstance(found, fields.TextFields) and found.main.target is not None
        return {
            "chats": isinstance(found, fields.ChatFields),
            "headed": isinstance(found, fields.TextFields) and found.needs_headings,
            "plain_prompts": has_targets or bool(split.target_path),
        }

    def choose(self, found: dict[str, Any], remembered: dict[str, Any], training: bool) -> None:
        """`found` is the scan of the data, and `remembered` holds the notes of an export."""
        wanted = self.data.as_chat
        self.as_chat = remembered.get("as_chat", False) if wanted is None else wanted
        self.headed = remembered.get("headed", False) or found.get("headed", False)
        self.learns_chats = self.as_chat or remembered.get("chats", not training or found.get("chats", False))
        tuning = found if training else remembered
        self.learns_plain_prompts = tuning.get("plain_prompts", False)
        # Every task that is built on causal_lm, such as DPO, notes "as_chat" in its export.
        if training or "as_chat" in remembered or remembered.get("task") in (self.task.name, "causal_lm"):
            has_only_chats = tuning.get("chats", False) and not self.learns_plain_prompts
            self.tuned_as_chat = self.as_chat or has_only_chats
        if self.as_chat and not self.task.encoder.tokenizer.chat_template:
            name = self.task.source.name
            raise UserError(f"Data.as_chat is True, but {name} has no chat template. Unset it.")

    def encoding_settings(self) -> dict[str, Any]:
        return {
            "as_chat": self.as_chat,
            "headed": self.headed,
            "end": self.task.encoder.end_id,
            "template": self.template.renderer.cache_key(),
        }

    def exported_notes(self) -> dict[str, Any]:
        return {
            "as_chat": self.as_chat,
            "headed": self.headed,
            "chats": self.learns_chats,
            "chat_template_kwargs": self.template.variables,
            "plain_prompts": self.learns_plain_prompts,
        }

    @functools.cached_property
    def asks_as_chat(self) -> bool:
        """Whether a plain prompt without a target becomes a user's turn."""
        return self.as_chat

    @functools.cached_property
    def template(self) -> ChatTemplate:
        variables = self.data.chat_template_kwargs
        if variables is None:
            variables = self.task.source.notes.get("chat_template_kwargs")
        return ChatTemplate(self.task.encoder, variables, self.task.schema.date)

    def choose_fields(self, table: readers.Table, split: Split) -> fields.Fields:
        named = split.labelled and self.data.target_column is not None
        as_chat = self.as_chat if split.labelled else self.asks_as_chat
        return fields.find_fields(table, split, self.data, "required" if named else "optional", as_chat)

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        """A conversation is a row with no text, whose target is its turns."""
        if table := rows.open_table(split, self.data):
            return self.read_table(table, split, self.choose_fields(table, split))
        lines = rows.read_texts(split, self.data)
        prompts = (PromptRow(Prompt(line.text), line.target, line.where) for line in lines)
        return self._to_rows(prompts, split, self.headed)

    def read_table(self, table: readers.Table, split: Split, found: fields.Fields) -> Iterator[rows.TextRow]:
        if isinstance(found, fields.ChatFields):
            conversations = forms.read_conversations(table, split, self.data, found)
            return (_clip_conversation(row, self._limit_for(split)) for row in conversations)
        headed = found.needs_headings or (self.headed and found.request.key != "prompt")
        return self._to_rows(forms.read_prompts(table, split, self.data, found), split, headed)

    def _limit_for(self, split: Split) -> int:
        return self.task.encoder.max_length

    def _is_turn(self, prompt: Prompt, split: Split) -> bool:
        if split.labelled:
            return self.as_chat
        if not self.asks_as_chat or self.data.as_chat is not None:
            return self.asks_as_chat
        return not self.template.is_applied_to(rows.join_pair(prompt.request))

    def _to_rows(self, prompts: Iterable[PromptRow], split: Split, headed: bool) -> Iterator[rows.TextRow]:
        headed = headed and (split.labelled or not self.asks_as_chat)
        for row in prompts:
            is_running_text = split.labelled and row.target is None
            if is_running_text:
                yield rows.TextRow(row.prompt.request, None, row.where)
                continue
            prompt, target, where = _clip_prompt(row, self._limit_for(split))
            if self._is_turn(prompt, split):
                yield rows.TextRow("", prompt.as_conversation(target if split.labelled else None), where)
            else:
                yield rows.TextRow(prompt.under_headings() if headed else prompt.as_written(), target, where)


class PromptFormat(RecordFormat):
    """Also reads prompts for the model to answer."""

    task: GeneratingTask

    @functools.cached_property
    def asks_as_chat(self) -> bool:
        if self.data.as_chat is not None:
            return self.data.as_chat
        if self.tuned_as_chat is not None:
            return self.tuned_as_chat
        # A base model may ship a template too, but does not stop at that template's end of turn.
        ends = generation_config.end_ids(self.task.generation)
        return bool(self.task.encoder.tokenizer.chat_template) and self.template.end_id in ends

    def _limit_for(self, split: Split) -> int:
        return super()._limit_for(split) if split.labelled else self.task.prompt_limit

    def prompt_row(self, text: str) -> rows.TextRow:
        """Returns the row that this text would be as a line of a file to predict."""
        prompt = PromptRow(Prompt(text), None, "")
        return next(self._to_rows([prompt], Split("predict", ""), self.headed))

    def prompt_text(self, text: str) -> str:
        """Returns the text of `prompt_row` as the tokenizer gets it."""
        row = self.prompt_row(text)
        if isinstance(row.target, Conversation):
            return self.template.prompt_text(row.target, "", Split("predict", ""))
        return rows.join_pair(row.text)
