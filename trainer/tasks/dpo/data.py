"""Reads preference pairs: a prompt with a chosen and a rejected reply, as texts or conversations."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import regex

from trainer.config import Data
from trainer.data import readers
from trainer.data.formats import chat, fields, rows
from trainer.data.formats.chat import Conversation, Message
from trainer.data.formats.prompts import read_nested_cell
from trainer.data.formats.related_columns import is_lost
from trainer.data.readers.cells import as_text
from trainer.data.readers.columns import (
    Column,
    describe_roles,
    describe_sample,
    find_column,
    find_first_named,
    list_columns,
)
from trainer.data.split import Split
from trainer.errors import UserError

_CHOSEN = ("chosen", "chosen_response", "response_j")
_REJECTED = ("rejected", "rejected_response", "response_k")
_CHATS = ("conversations", "messages")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", *_CHATS)
_SAMPLED_ROWS = 20
# Searches from the end. Chinese, Japanese, Thai and their neighbours put no spaces between words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LAST_WORD = regex.compile(rf"(?rV1) ?[\w--[{_UNSPACED}]]*")
# Two replies may start with a shorter prompt by chance, as they do with "Hello".
_LEAST_BYTES_OF_A_SURE_REPEAT = 16


class Pair(NamedTuple):
    chosen: rows.TextRow
    rejected: rows.TextRow

    @property
    def prompt(self) -> rows.TextRow:
        """The row without its reply."""
        turns = self.chosen.target
        if not isinstance(turns, Conversation):
            return self.chosen._replace(target=None)
        return self.chosen._replace(target=turns.first(turns.loss_mask.index(True, 1)).without_loss())


@dataclass(frozen=True)
class PairFields:
    prompt: Column | None
    chosen: Column
    rejected: Column
    sides: tuple[fields.Fields, fields.Fields] | None  # the fields of each side; None for two whole texts

    def describe(self, table: readers.Table) -> str:
        prompt = [self.prompt] if self.prompt else []
        roles = {"prompt": prompt, "chosen": [self.chosen], "rejected": [self.rejected]}
        if self.sides:
            others = self.sides[0].by_role()
            roles |= {role: others[role] for role in others if role not in ("reply", "chat messages")}
        return f"{table.description}; {describe_roles(table, roles)}"


# Choosing the columns.


def _sample_cells(column: Column) -> list[Any]:
    return column.cells[:_SAMPLED_ROWS]


def _is_turns(cell: Any) -> bool:
    return chat.is_conversation([cell] if isinstance(cell, dict) else cell)


def _holds_turns(column: Column | None) -> bool:
    return column is not None and any(map(_is_turns, _sample_cells(column)))


def _holds_whole_chats(column: Column) -> bool:
    return any(map(chat.has_request, _sample_cells(column)))


def _ends_with_replies(column: Column) -> bool:
    """Whether a "messages" column is a copy of a whole conversation, and so not a prompt."""
    cells = [chat.parse_records(cell) for cell in _sample_cells(column) if chat.is_conversation(cell)]
    return column.key in _CHATS and not any(chat.has_request(cell[-1:]) for cell in cells)


def _start_alike(chosen: Column, rejected: Column) -> bool:
    return all(
        isinstance(one, str) and isinstance(other, str) and find_shared_start(one, other)
        for one, other in zip(_sample_cells(chosen), _sample_cells(rejected), strict=True)
    )


def _assign_chat_fields(found: PairFields, split: Split, data: Data) -> PairFields:
    """Reads each side as a whole conversation. `with_prompts_once` prepends the prompt to it."""
    whole = fields.assign_chat_fields(found.chosen, split, replace(data, target_column=found.chosen.index))
    checked = [column.index for column in whole.unusable]
    if found.prompt and not _holds_turns(found.prompt) and found.prompt.index not in checked:
        whole = replace(whole, unusable=[*whole.unusable, found.prompt])
    chosen = whole
    history = find_first_named(list_columns(found.chosen.table), _CHATS)
    if history and not _holds_whole_chats(found.chosen):
        chosen = replace(whole, unusable=[*whole.unusable, history])
    return replace(found, sides=(chosen, replace(whole, turns=found.rejected)))


def has_pair_columns(table: readers.Table) -> bool:
    return all(find_first_named(list_columns(table), names) for names in (_CHOSEN, _REJECTED))


def pair_fields(table: readers.Table, split: Split, data: Data, as_chat: bool) -> PairFields:
    if data.target_column is not None or data.pair_column is not None:
        raise UserError(
            'The replies are "chosen" and "rejected". Unset Data.target_column and Data.pair_column.'
        )
    columns = list_columns(table)
    chosen = find_first_named(columns, _CHOSEN)
    rejected = find_first_named(columns, _REJECTED)
    if chosen is None or rejected is None:
        raise UserError(
            f'{table.path} needs the columns "prompt", "chosen" and "rejected". {describe_sample(table)}'
        )
    is_whole = _holds_whole_chats(chosen)
    prompt = find_first_named(columns, _PROMPTS)
    if data.text_column is not None:
        prompt = find_column(columns, data.text_column, "Data.text_column")
    if prompt and (prompt.index == chosen.index or is_whole and _ends_with_replies(prompt)):
        prompt = None
    found = PairFields(prompt, chosen, rejected, None)
    if prompt is None and not is_whole:
        if as_chat or not _start_alike(chosen, rejected):
            raise UserError(
                f'{table.path} has no "prompt" column. Name it in Data.text_column. {describe_sample(table)}'
            )
        return found
    if any(map(_holds_turns, (prompt, chosen, rejected))):
        return _assign_chat_fields(found, split, data)
    texts = fields.find_text_fields(
        table, split, replace(data, target_column=chosen.index), "required", as_chat
    )
    other = replace(texts, main=replace(texts.main, target=rejected.index))
    return PairFields(texts.request, chosen, rejected, (texts, other))


def copy_without_counts(split: Split) -> Split:
    """A copy of the split for the rejected replies, so that the summary counts each pair once."""
    return replace(split, remarks=Counter())


# Making the prompt appear once. Data sets store it apart, within the replies, or both.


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
            # The column's spacing differs. Use that of the replies, since they are what was rated.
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
            return prompt.without_loss().then(reply.after(count))
    # The prompt may also be only the last request of a whole conversation.
    for start in range(len(answered) - len(asked), 0, -1):
        if reply.messages[0]["role"] != "assistant" and answered[start : start + len(asked)] == asked:
            return reply.first(start + len(asked)).without_loss().then(reply.after(start + len(asked)))
    return prompt.without_loss().then(reply)


class _EditedTable(readers.Table):
    """A table in whose rows some cells are replaced. `edit` gives them by their column's index."""

    def __init__(self, table: readers.Table, edit: Callable[[readers.Row], dict[int, Any]]) -> None:
        vars(self).update(vars(table))
        self._edit = edit

    def rows(self, keep_blank: bool = False) -> Iterator[readers.Row]:
        for row in super().rows(keep_blank):
            cells = self._edit(row)
            yield row._replace(values=[cells.get(index, cell) for index, cell in enumerate(row.values)])


def _read_turns(row: readers.Row, column: Column, role: str, split: Split) -> Conversation:
    """A cell's turns. A text, even an empty one, is one turn of that role."""
    cell = row.values[column.index]
    if not (_is_turns(cell) or isinstance(cell, list | dict) and cell):
        return chat.make_turn(role, "" if isinstance(cell, list | dict) else as_text(cell))
    cell = read_nested_cell(row, column)
    return chat.read_conversation([cell] if isinstance(cell, dict) else cell, row.where, split)


def _add_prompt(
    row: readers.Row, column: Column, replies: list[Conversation], split: Split
) -> list[Conversation]:
    prompt = _read_turns(row, column, "user", split)
    is_text = not _is_turns(row.values[column.index])
    if is_text and all(reply.messages[0]["role"] != "assistant" for reply in replies):
        return replies  # Already whole conversations. `read_conversations` checks for the prompt.
    if is_text and not prompt.messages[0]["content"].strip():
        raise UserError(f"{row.where}: {column.title} is empty, so the replies answer nothing. Fill it in.")
    # "messages" often holds the chosen conversation, reply and all.
    ends_with_reply = prompt.messages[-1:] in [reply.messages for reply in replies]
    if column.key in _CHATS and prompt.messages[1:] and ends_with_reply:
        prompt = prompt.first(len(prompt.messages) - 1)
    return [join_turns(prompt, reply) for reply in replies]


def _edit_chats(found: PairFields, split: Split, row: readers.Row) -> dict[int, Any]:
    sides = (found.chosen, found.rejected)
    chats = [_read_turns(row, column, "assistant", split) for column in sides]
    if found.prompt:
        chats = _add_prompt(row, found.prompt, chats, split)
    return {column.index: chat.to_cell(turns) for column, turns in zip(sides, chats, strict=True)}


def _read_texts(row: readers.Row, columns: list[Column]) -> list[str]:
    return [readers.text_of(row, column.index) for column in columns]


def _edit_texts(columns: list[Column], always_repeated: bool, row: readers.Row) -> dict[int, Any]:
    prompt, *replies = _read_texts(row, columns)
    prompt, replies = split_texts(prompt, replies, always_repeated)
    return {column.index: text for column, text in zip(columns, [prompt, *replies], strict=True)}


def with_prompts_once(table: readers.Table, split: Split, found: PairFields) -> readers.Table:
    """The table with each prompt stored once: inside whole conversations, or apart from text replies."""
    if found.sides and isinstance(found.sides[0], fields.ChatFields):
        return _EditedTable(table, functools.partial(_edit_chats, found, split))
    assert found.prompt
    columns = [found.prompt, found.chosen, found.rejected]
    always_repeated = all(
        starts_replies(prompt, replies) or is_in_shared_start(prompt, replies)
        for prompt, *replies in (_read_texts(row, columns) for row in table.sample[:_SAMPLED_ROWS])
    )
    return _EditedTable(table, functools.partial(_edit_texts, columns, always_repeated))


def read_whole_texts(table: readers.Table, split: Split, data: Data, found: PairFields) -> Iterator[Pair]:
    """Reads pairs with an implicit prompt, which is the common prefix of the two texts."""
    parts = fields.find_prompt_parts(table)
    for row in rows.rows_with_roles(table, split, {"chosen": [found.chosen], "rejected": [found.rejected]}):
        texts = _read_texts(row, [found.chosen, found.rejected])
        if lost := [column for column in parts if is_lost(column, row.values[column.index], texts[0])]:
            raise UserError(
                f"{row.where}: {lost[0].title} would be left out of the example. Write it into both texts, "
                "or name it in Data.text_column to put it before them."
            )
        prompt = find_shared_start(*texts)
        sides = [rows.TextRow(data.prefix + prompt, text.removeprefix(prompt), row.where) for text in texts]
        yield Pair(*sides)


def mask_shared_turns(pair: Pair) -> Pair:
    """Removes the loss from the turns that both conversations share, since those are the prompt."""
    chats = [side.target for side in pair]
    if not all(isinstance(turns, Conversation) for turns in chats):
        return pair
    turns_of_both = zip(*(turns.messages[:-1] for turns in chats), strict=False)
    are_equal = [one == other for one, other in turns_of_both]
    shared = [*are_equal, False].index(False)
    marked = [replace(turns, loss_mask=[False] * shared + turns.loss_mask[shared:]) for turns in chats]
    for name, turns in zip(Pair._fields, marked, strict=True):
        if not any(turns.loss_mask[1:]):
            raise UserError(
                f"{pair.chosen.where}: the {name} conversation has no reply to learn after its prompt. "
                'Add one; an empty reply is {"role": "assistant", "content": ""}.'
            )
    return Pair(*(side._replace(target=turns) for side, turns in zip(pair, marked, strict=True)))
