"""The usual names of the fields in a language model's records, and what their cells hold."""

from collections.abc import Iterable, Iterator
from typing import Any

from trainer.config import Data
from trainer.data import column_names
from trainer.data.formats import chat
from trainer.data.formats.columns.contents import Column
from trainer.data.readers import Table
from trainer.data.readers.cells import as_text
from trainer.data.readers.columns import matches
from trainer.data.split import Split
from trainer.errors import UserError

# Where several are present, the order counts.
CHATS = ("messages", "conversations", "conversation", "chat", "prompt")
INSTRUCTIONS = ("instruction", "question", "query", "problem")
REQUESTS = ("prompt", *INSTRUCTIONS)
SPEAKERS = ("user", "human")  # a request only beside an assistant: otherwise it is somebody's name
_ASSISTANTS = ("assistant", "gpt", "bot")
TARGETS = (*column_names.TARGET, frozenset((*_ASSISTANTS, "reply", "solution")))
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
CONTEXTS = ("context", "contexts", "input", "inputs", "input_text")
TEMPLATE_KWARGS = "chat_template_kwargs"  # holds any other variables of a chat template
VARIABLES = {
    "tools": "tools",
    "functions": "tools",
    "documents": "documents",
    TEMPLATE_KWARGS: TEMPLATE_KWARGS,
}
# These belong to the example, but no form here has a place for them.
PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response", "response_j", "response_k")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
HISTORIES = ("history", "chat_history")
MORE_ASKED = ("choices", "options", *HISTORIES, *_MEDIA)
WEIGHTS = ("weight", "sample_weight", "loss_weight")  # of a whole row


def texts_in(cell: Any) -> Iterator[str]:
    """The words of a cell. Of a turn, only what is said."""
    cell = chat.parsed(cell)
    if isinstance(cell, dict):
        cell = [cell[key] for key in chat.CONTENT_KEYS if key in cell] or list(cell.values())
    if isinstance(cell, list | tuple):
        yield from (text for item in cell for text in texts_in(item))
    elif (text := as_text(cell)).strip() not in ("", "[]"):
        yield text


def holds(whole: str, cell: Any) -> bool:
    """Whether the text already has all that the cell says, apart from spacing."""
    absent = [text for text in texts_in(cell) if text not in whole]
    if not absent:
        return True
    squeezed = "".join(whole.split())
    return all("".join(text.split()) in squeezed for text in absent)


def is_lost(column: Column, cell: Any, example: str) -> bool:
    """Whether the example would be another one if this cell were used."""
    if column.key in WEIGHTS:
        return as_text(cell).strip() not in ("", "1", "1.0")
    return not holds(example, cell)


def list_columns(table: Table) -> list[Column]:
    return [Column(table, index) for index in range(len(table.columns))] if table.has_header else []


def find_named(columns: list[Column], keys: Iterable[str]) -> list[Column]:
    return [column for key in keys for column in columns if column.key == key]


def sample_cells(column: Column) -> list[Any]:
    return [row.values[column.index] for row in column.table.sample()]


def is_restated(column: Column, others: list[Column]) -> bool:
    """Whether the other columns say all that this one does, in every sampled row."""
    for row in column.table.sample():
        whole = "\n".join(as_text(row.values[other.index]) for other in others)
        if not holds(whole, row.values[column.index]):
            return False
    return True


def join_titles(columns: list[Column]) -> str:
    return " and ".join(column.title for column in columns)


def is_chat(column: Column) -> bool:
    return any(map(chat.is_conversation, sample_cells(column)[:20]))


def find_given_target(columns: list[Column], data: Data) -> list[Column]:
    if data.target_column is None or not columns:
        return []
    return [columns[index] for index in matches(columns[0].table, data.target_column)]


def find_named_targets(columns: list[Column]) -> list[Column]:
    """Those with the best name. A number under it, beside sentences, may be a class: both are given."""
    found = [column for tier in TARGETS for column in columns if column.key in tier and column.values]
    best = next((tier for tier in TARGETS if any(column.key in tier for column in found)), frozenset())
    named = [column for column in found if column.key in best]
    if all(column.numeric for column in named):
        named += [column for column in found if column.sentences]
    return named


def find_requests(columns: list[Column]) -> list[Column]:
    keys = (*REQUESTS, *SPEAKERS) if find_named(columns, _ASSISTANTS) else REQUESTS
    return [
        each for each in find_named(columns, keys) if each.values and not each.numeric and not each.nested
    ]


def refuse_judgements(table: Table, split: Split, data: Data) -> None:
    """Records that say how good a reply is. Learning each as it stands would teach the bad ones too."""
    columns = list_columns(table)
    if not split.labelled or data.target_column is not None:
        return
    text_is_chosen = data.text_column is not None and not any(
        column.index in matches(table, data.text_column) for column in find_named(columns, REQUESTS)
    )
    if text_is_chosen:
        return
    if rivals := [
        column for column in find_named(columns, PREFERENCES) if column.values and not column.yes_or_no
    ]:
        raise UserError(
            f"{table.path} has {join_titles(rivals)}, which compare replies, but this task learns one text. "
            "To learn from the comparison, use gin/tasks/preference.gin. "
            f"To learn from {rivals[0].title} alone, name it in Data.target_column, or in Data.text_column "
            "if it holds the prompt too."
        )
    verdicts = [
        column for column in find_named(columns, ["label"]) if "false" in map(str.lower, column.values)
    ]
    if verdicts and find_named(columns, ["prompt"]) and (replies := find_named(columns, ["completion"])):
        raise UserError(
            f"{table.path}: {verdicts[0].title} marks some replies as bad, but all would be learnt. "
            f"Remove those rows, and set Data.target_column to {replies[0].title}."
        )
