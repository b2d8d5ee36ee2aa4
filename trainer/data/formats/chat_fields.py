"""Which of a record's fields hold a conversation, and which belong to it."""

from dataclasses import dataclass

from trainer.config import Data
from trainer.data.formats import chat as turns
from trainer.data.formats.columns.contents import Column
from trainer.data.formats.fields import (
    CHATS,
    CONTEXTS,
    HISTORIES,
    MORE_ASKED,
    PREFERENCES,
    REQUESTS,
    SYSTEM,
    VARIABLES,
    WEIGHTS,
    find_given_target,
    find_named,
    find_named_targets,
    find_requests,
    is_chat,
    is_restated,
    join_titles,
    list_columns,
    sample_cells,
)
from trainer.data.readers import Table, find_column
from trainer.data.readers.columns import matches
from trainer.data.split import Split
from trainer.errors import UserError


@dataclass(frozen=True)
class ChatFields:
    turns: Column
    reply: Column | None
    system: list[Column]
    variables: dict[str, Column]
    unusable: list[Column]  # these belong to the example, unless the rest already holds them

    def by_role(self) -> dict[str, list[Column]]:
        roles = {"chat messages": [self.turns], "reply": [self.reply] if self.reply else []}
        return roles | {"system": self.system} | {name: [column] for name, column in self.variables.items()}


def _chat_column(table: Table, data: Data) -> Column | None:
    columns = list_columns(table)
    if data.text_column is not None:
        if not matches(table, data.text_column):
            return None
        column = Column(table, find_column(table, data.text_column, "Data.text_column"))
        return column if isinstance(sample_cells(column)[0], list) or is_chat(column) else None
    for column in find_named(columns, ["messages"]):
        if any(map(turns.looks_like_records, sample_cells(column))):
            return column
    replies = find_given_target(columns, data) + find_named_targets(columns)
    others = [column for column in columns if column not in replies and column.key not in HISTORIES]
    chats = [column for column in others if is_chat(column) and column.key not in PREFERENCES]
    # Under its usual name, a list in some other form is an error: the text is certainly no other column.
    usual = [
        each
        for each in find_named(others, CHATS[:-1])
        if any(map(turns.looks_like_records, sample_cells(each)))
    ]
    chats = (usual or find_named(chats, CHATS))[:1] or chats
    if len(chats) > 1:
        raise UserError(
            f"{table.path}: {join_titles(chats)} hold conversations. Name one in Data.text_column."
        )
    if not chats:
        # A whole conversation may stand as the reply, as `chosen` often does.
        return next((column for column in replies[:1] if _has_request(column)), None)
    flat = find_named(columns, (*REQUESTS, *SYSTEM, *CONTEXTS, "text")) + replies
    flat = [column for column in flat if not column.nested and column is not chats[0] and not is_chat(column)]
    return None if flat and is_restated(chats[0], flat) else chats[0]


def _has_request(column: Column) -> bool:
    return is_chat(column) and all(map(turns.has_request, filter(None, sample_cells(column)[:20])))


def of_chats(table: Table, split: Split, data: Data) -> ChatFields | None:
    """None if the records are not conversations."""
    chat = _chat_column(table, data)
    return None if chat is None else around_chat(chat, split, data)


def around_chat(chat: Column, split: Split, data: Data) -> ChatFields:
    """The roles of the other columns, when this one holds the turns."""
    table = chat.table
    others = [column for column in list_columns(table) if column.index != chat.index]
    if data.target_column is None:
        replies = [column for column in find_named_targets(others) if not column.numeric]
    elif split.labelled:
        wanted = find_column(table, data.target_column, "Data.target_column")
        replies = [column for column in others if column.index == wanted]
    else:
        replies = []
    if len(replies) > 1:
        raise UserError(f"{table.path}: the reply could be {join_titles(replies)}. Set Data.target_column.")
    variables = {VARIABLES[column.key]: column for column in reversed(find_named(others, VARIABLES))}
    unusable = find_named(others, (*CONTEXTS, *MORE_ASKED))
    if chat.key not in CHATS:
        unusable += find_requests(others)
    if split.labelled:
        unusable += find_named(others, WEIGHTS)
    return ChatFields(chat, next(iter(replies), None), find_named(others, SYSTEM), variables, unusable)
