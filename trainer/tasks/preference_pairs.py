"""A table's records as a prompt with two replies, in the forms that causal_lm reads one reply in."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer.config import Data
from trainer.data import readers
from trainer.data.readers.columns import listing
from trainer.errors import UserError
from trainer.tasks import fields, rows, turns
from trainer.tasks.columns.contents import Column
from trainer.tasks.split import Split
from trainer.tasks.turns import Conversation

_CHOSEN = ("chosen", "chosen_response", "response_j")
_REJECTED = ("rejected", "rejected_response", "response_k")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "conversations", "messages")
_SAMPLED_ROWS = 20

Reading = fields.ChatFields | fields.TextFields


class Pair(NamedTuple):
    chosen: rows.TextRow
    rejected: rows.TextRow


@dataclass(frozen=True)
class PairFields:
    chosen: Column
    rejected: Column
    readings: tuple[Reading, Reading] | None  # of each reply with its prompt; None for two whole texts

    def describe(self, table: readers.Table) -> str:
        roles = {"chosen": [self.chosen], "rejected": [self.rejected]}
        if self.readings:
            reading = self.readings[0]
            prompt = reading.turns if isinstance(reading, fields.ChatFields) else reading.request
            others = {
                role: columns
                for role, columns in reading.by_role().items()
                if role not in ("reply", "chat messages")
            }
            roles = ({} if prompt.index == self.chosen.index else {"prompt": [prompt]}) | roles | others
        named = [
            f"{role}: {', '.join(each.title for each in columns)}"
            for role, columns in roles.items()
            if columns
        ]
        used = [column.index for columns in roles.values() for column in columns]
        return "; ".join([table.description, *named]) + readers.not_used(table, used)


def _first_named(table: readers.Table, keys: tuple[str, ...]) -> Column | None:
    columns = [Column(table, index) for index in range(len(table.columns))]
    return next((column for key in keys for column in columns if column.key == key), None)


def _sampled(column: Column) -> list[object]:
    return [row.values[column.index] for row in column.table.sample()[:_SAMPLED_ROWS]]


def _holds_whole_chats(column: Column) -> bool:
    return any(turns.is_conversation(cell) and turns.has_request(cell) for cell in _sampled(column))


def _start_alike(chosen: Column, rejected: Column) -> bool:
    texts = zip(_sampled(chosen), _sampled(rejected), strict=True)
    return all(
        isinstance(one, str) and isinstance(other, str) and _shared_start(one, other) for one, other in texts
    )


def _shared_start(one: str, other: str) -> str:
    """Up to the last whole word, so that the replies start with their space."""
    return os.path.commonprefix([one, other]).rpartition(" ")[0]


def pair_fields(table: readers.Table, split: Split, data: Data, as_chat: bool) -> PairFields:
    if data.target_column is not None or data.pair_column is not None:
        raise UserError(
            'The replies are "chosen" and "rejected". Unset Data.target_column and Data.pair_column.'
        )
    chosen = _first_named(table, _CHOSEN)
    rejected = _first_named(table, _REJECTED)
    if chosen is None or rejected is None:
        raise UserError(f'{table.path} needs the columns "prompt", "chosen" and "rejected". {listing(table)}')
    if _holds_whole_chats(chosen) and (
        chat := fields.of_chats(table, split, replace(data, text_column=chosen.index))
    ):
        whole = replace(chat, reply=None)
        return PairFields(chosen, rejected, (whole, replace(whole, turns=rejected)))
    prompt = _first_named(table, _PROMPTS)
    if data.text_column is not None:
        prompt = Column(table, readers.find_column(table, data.text_column, "Data.text_column"))
    if prompt is None:
        if as_chat or not _start_alike(chosen, rejected):
            raise UserError(
                f'{table.path} has no "prompt" column. Name it in Data.text_column. {listing(table)}'
            )
        return PairFields(chosen, rejected, None)
    data = replace(data, target_column=chosen.index)
    if chat := fields.of_chats(table, split, replace(data, text_column=prompt.index)):
        return PairFields(chosen, rejected, (chat, replace(chat, reply=rejected)))
    texts = fields.of_texts(table, split, data, "required", as_chat)
    return PairFields(
        chosen, rejected, (texts, replace(texts, main=replace(texts.main, target=rejected.index)))
    )


def uncounted(split: Split) -> Split:
    """For the rejected replies: a pair is one row, so only its chosen reply adds to the summary's counts."""
    return replace(split, remarks=Counter())


def of_whole_texts(table: readers.Table, split: Split, data: Data, found: PairFields) -> Iterator[Pair]:
    """Each text starts with the prompt."""
    for row in rows.rows_of(table, split, ""):
        texts = [readers.text_of(row, column.index) for column in (found.chosen, found.rejected)]
        prompt = _shared_start(*texts)
        yield Pair(
            *(rows.TextRow(data.prefix + prompt, text.removeprefix(prompt), row.where) for text in texts)
        )


def after_shared_turns(pair: Pair) -> Pair:
    """In whole conversations, the turns before the first that differs are the prompt."""
    chats = [side.target for side in pair]
    if not all(isinstance(chat, Conversation) for chat in chats):
        return pair
    turns_of_both = zip(*(chat.messages[:-1] for chat in chats), strict=False)
    shared = [*(one == other for one, other in turns_of_both), False].index(False)
    marked = [replace(chat, learnt=[False] * shared + chat.learnt[shared:]) for chat in chats]
    return Pair(*(side._replace(target=chat) for side, chat in zip(pair, marked, strict=True)))
