"""Reads a table's rows as prompts or conversations for supervised fine-tuning (SFT).

A field that belongs to an example is never dropped silently: it is used, or an error or warning names it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trainer.config import Data
from trainer.data import readers
from trainer.data.formats import chat, fields, rows
from trainer.data.formats.chat import Conversation
from trainer.data.formats.related_columns import contains_text, is_lost, iterate_texts
from trainer.data.formats.texts import CONTEXT, REQUEST, SYSTEM, ComposedText, Text, mark_text
from trainer.data.readers.cells import short_repr, without_nulls
from trainer.data.readers.columns import Column
from trainer.data.split import Split
from trainer.errors import UserError

INSTRUCTION_HEADING = "### Instruction:\n"


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _write_headings(system: str, request: str, context: str) -> str:
    given = f"### Input:\n{context}" if context else ""
    return paragraphs(system, INSTRUCTION_HEADING + request, given, "### Response:\n")


@dataclass(frozen=True)
class Prompt:
    """A model's input in parts, which are joined differently for each kind of model."""

    request: Text
    system: str = ""
    context: str = ""
    variables: dict[str, Any] = field(default_factory=dict)  # for a chat template

    def for_encoder(self) -> Text:
        """Puts the context last, since an encoder's input is truncated at its end."""
        if not isinstance(self.request, str):
            return self.request
        return paragraphs(self.system, self.request, self.context)

    def _compose(self, write: Callable[[str, str, str], str]) -> ComposedText:
        """`write` takes the system text, the request and the context."""
        parts = (self.system, rows.join_pair(self.request), self.context)
        marked = map(mark_text, parts, (SYSTEM, REQUEST, CONTEXT))
        return ComposedText.of(write(*parts), write(*marked))

    def as_written(self) -> str:
        """Puts the request last, since the target continues from it."""
        if not (self.system or self.context):
            return rows.join_pair(self.request)
        return self._compose(lambda system, request, context: paragraphs(system, context, request))

    def under_headings(self) -> str:
        """With Alpaca's headings, which show the model where its response starts."""
        if INSTRUCTION_HEADING in rows.join_pair(self.request):
            return self.as_written()
        return self._compose(_write_headings)

    def as_conversation(self, reply: str | None) -> Conversation:
        asked = rows.join_pair(self.request)
        if self.context:
            asked = self._compose(lambda _, request, context: paragraphs(request, context))
        conversation = chat.make_turn("user", asked)
        if self.system:
            conversation = chat.make_turn("system", self.system).then(conversation)
        if reply is not None:
            conversation = conversation.then(chat.make_turn("assistant", reply))
        return replace(conversation, variables=self.variables)


class PromptRow(NamedTuple):
    prompt: Prompt
    target: str | None
    where: str


def _report_left_out(
    row: readers.Row, columns: list[Column], example: str, split: Split, setting: str, is_set: bool
) -> None:
    """Refuses a row that would lose content. Only warns if the user chose the columns with `setting`."""
    lost = [column.title for column in columns if is_lost(column, row.values[column.index], example)]
    if is_set:
        for title in lost:
            split.notice(f"{split.path}: {title} is left out of the examples, since {setting} is set.")
    elif lost:
        raise UserError(
            f"{row.where}: {' and '.join(lost)} would be left out of the example. Write that into the "
            f"text, remove it, or set {setting} to do without it."
        )


def _read_text(row: readers.Row, column: Column) -> str:
    """A list of texts, such as retrieved passages, becomes paragraphs."""
    cell = row.values[column.index]
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return paragraphs(*cell)
    if isinstance(cell, list | dict):
        raise UserError(
            f"{row.where}: {column.title} belongs to the prompt, but holds {short_repr(cell)}. "
            "Store it as text, or remove it."
        )
    text = readers.text_of(row, column.index)
    return text if text.strip() else ""


def _read_texts_not_in(prompt: str, row: readers.Row, columns: list[Column]) -> str:
    texts = [_read_text(row, column) for column in columns]
    return paragraphs(*(text for text in texts if not contains_text(prompt, text)))


def read_nested_cell(row: readers.Row, column: Column) -> Any:
    cell = chat.parse_records(row.values[column.index])
    return without_nulls(cell) if column.table.fills_with_nulls else cell


def _read_variables(row: readers.Row, columns: dict[str, Column]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for name, column in columns.items():
        cell = read_nested_cell(row, column)
        if name == fields.TEMPLATE_KWARGS:
            variables |= chat.check_template_kwargs(cell, f"{row.where}: {column.title}")
            continue
        if not any(iterate_texts(cell)):
            continue
        if isinstance(cell, list):
            # Parquet cannot hold records of differing shapes, so people store each as JSON.
            cell = list(map(chat.parse_json, cell))
        if not (isinstance(cell, list) and all(isinstance(item, dict) for item in cell)):
            raise UserError(f"{row.where}: {column.title} must be a list of records, not {short_repr(cell)}.")
        if column.key == "functions":  # the older form of tools
            cell = [item if "function" in item else {"type": "function", "function": item} for item in cell]
        variables[name] = cell
    return variables


def read_prompts(
    table: readers.Table, split: Split, data: Data, found: fields.TextFields
) -> Iterator[PromptRow]:
    main = found.main
    text_is_set = data.text_column is not None or data.pair_column is not None
    for row in rows.rows_with_roles(table, split, main.by_role(table) | found.by_role()):
        request = rows.text_in(row, main, data.prefix)
        target = None if main.target is None else readers.text_of(row, main.target)
        # A complete prompt is often stored beside the parts it was made of, which must not be added twice.
        finished = "" if found.is_bare_request else rows.join_pair(request)
        system = _read_texts_not_in(finished, row, found.system)
        context = _read_texts_not_in(finished, row, found.contexts)
        lacks_target = target is not None and not target.strip()
        replies = found.unusable_replies + (found.other_replies if lacks_target else [])
        if found.unusable or replies:
            example = paragraphs(system, context, rows.join_pair(request), target or "")
            _report_left_out(row, found.unusable, example, split, "Data.text_column", text_is_set)
            _report_left_out(row, replies, example, split, "Data.target_column", False)
        variables = _read_variables(row, found.variables)
        yield PromptRow(Prompt(request, system, context, variables), target, row.where)


def _with_reply(
    asked: Conversation, row: readers.Row, column: Column, is_prompt: bool, split: Split, data: Data
) -> Conversation:
    """Appends a reply that has its own column. The turns before it are then the prompt, and get no loss."""
    cell = read_nested_cell(row, column)
    if isinstance(cell, dict):
        cell = [cell]
    if isinstance(cell, list) and cell:
        reply = chat.read_conversation(cell, row.where, split)
        if reply.messages[: len(asked.messages)] == asked.messages:
            reply = reply.after(len(asked.messages))
    elif (text := _read_text(row, column)) or column.key == "completion":
        reply = chat.make_turn("assistant", text)
    else:
        return asked
    if asked.messages[-1]["role"] != "assistant":
        return asked.without_loss().then(reply)
    if contains_text(_join_contents(asked), reply.messages):
        return asked
    # As in TRL, a completion follows its prompt whatever that ends with.
    if is_prompt or column.key == "completion":
        return asked.without_loss().then(reply)
    if data.text_column is None:
        raise UserError(
            f"{row.where}: the turns end with a reply, and {column.title} holds another. Remove one of them, "
            "or name the turns in Data.text_column to learn those alone."
        )
    split.notice(f"{split.path}: {column.title} is left out where the turns end with a reply already.")
    return asked


def _join_contents(conversation: Conversation) -> str:
    return paragraphs(*(message["content"] for message in conversation.messages))


def _with_system(conversation: Conversation, row: readers.Row, columns: list[Column]) -> Conversation:
    system = paragraphs(*(_read_text(row, column) for column in columns))
    if not system:
        return conversation
    first = conversation.messages[0]
    if first["role"] != "system":
        return chat.make_turn("system", system).then(conversation)
    if not contains_text(first["content"], system):
        raise UserError(
            f"{row.where} has two system prompts: {columns[0].title} and its first turn. Remove one of them."
        )
    return conversation


def read_conversations(
    table: readers.Table, split: Split, data: Data, found: fields.ChatFields
) -> Iterator[rows.TextRow]:
    """Yields each conversation as the `target` of a row whose text is empty."""
    for row in rows.rows_with_roles(table, split, found.by_role()):
        if row.blank:
            yield rows.TextRow("", chat.make_turn("user", ""), row.where)
            continue
        conversation = chat.read_conversation(read_nested_cell(row, found.turns), row.where, split)
        if found.reply and split.labelled:
            is_prompt = found.turns.key == "prompt"
            conversation = _with_reply(conversation, row, found.reply, is_prompt, split, data)
        conversation = _with_system(conversation, row, found.system)
        example = _join_contents(conversation)
        text_is_set = data.text_column is not None
        _report_left_out(row, found.unusable, example, split, "Data.text_column", text_is_set)
        variables = _read_variables(row, found.variables)
        yield rows.TextRow("", replace(conversation, variables=variables), row.where)


def read_exchanges(
    table: readers.Table, split: Split, data: Data, found: fields.ChatFields
) -> Iterator[PromptRow]:
    """Reads single-turn conversations as a prompt and a target, for a model with no chat template."""
    for _, conversation, where in read_conversations(table, split, data, found):
        messages = conversation.messages
        contents = {message["role"]: message["content"] for message in messages}
        speakers = [message["role"] for message in messages if message["role"] != "system"]
        is_exchange = speakers == ["user", "assistant"] or (speakers == ["user"] and not split.labelled)
        others = [*conversation.variables, *(key for message in messages for key in message)]
        others = [key for key in dict.fromkeys(others) if key not in ("role", "content")]
        if others or not is_exchange or len(contents) < len(messages):
            held = ", ".join(others) or f"turns of {', '.join(message['role'] for message in messages[:9])}"
            raise UserError(
                f"{where}: {found.turns.title} has {held}, but this task takes one request and its reply. "
                "Use causal_lm with a chat model, or prompt and target columns."
            )
        if split.labelled and not conversation.loss_mask[-1]:
            split.remarks['skipped: its reply has a "weight" of 0'] += 1
            continue
        prompt = Prompt(data.prefix + contents["user"], contents.get("system", ""))
        yield PromptRow(prompt, contents.get("assistant"), where)
