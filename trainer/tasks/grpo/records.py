"""A prompt with its row's other columns, which the reward functions get."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from trainer.data.examples import Examples
from trainer.data.formats import fields, rows
from trainer.data.formats.chat import Conversation, Message
from trainer.data.split import Split
from trainer.tasks.causal_lm.formats import PromptFormat

# The token cache holds each row as JSON, so a step reads its rows as it reads their tokens.
ROW_STREAM = "row"
ROW_BYTES = f"{ROW_STREAM}/bytes"
# These would collide with the arguments that every reward function gets.
_RESERVED = ("prompt", "prompts", "completion", "completions", "completion_ids", "trainer_state")


class Row(NamedTuple):
    """What the rewards get of a record."""

    prompt: str | list[Message]
    columns: dict[str, Any]
    where: str


class PromptRecord(NamedTuple):
    model_input: rows.TextRow
    prompt: str | list[Message]  # in the file's own form, even if the model gets a text as a user's turn
    columns: dict[str, Any]

    def to_bytes(self) -> bytes:
        """It names no file, since a run must resume after its data has been moved."""
        return json.dumps([self.prompt, self.columns], default=str).encode()

    def as_stored(self) -> Row:
        """Evaluation must give the rewards the same values that training gets from the token cache."""
        return _decode_row(self.to_bytes(), self.model_input.where)


def _decode_row(stored: bytes, where: str) -> Row:
    prompt, columns = json.loads(stored)
    return Row(prompt, columns, where)


def decode_rows(examples: Examples, path: str) -> list[Row]:
    return [
        _decode_row(
            each[ROW_BYTES].astype(np.uint8).tobytes(), f"row {each['examples/record'] + 1} of {path}"
        )
        for each in examples.one_by_one()
    ]


def without_rows(examples: Examples) -> Examples:
    """The devices must not get the rows."""
    kept = {name: values for name, values in examples.fields.items() if name != ROW_BYTES}
    return Examples(kept, {name: sizes for name, sizes in examples.lengths.items() if name != ROW_STREAM})


def _recover_prompt(row: rows.TextRow, is_chat: bool) -> str | list[Message]:
    if not isinstance(row.target, Conversation):
        return str(rows.join_pair(row.text))
    messages = row.target.messages
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    return asked if is_chat else str(asked[-1]["content"])


def read_records(format: PromptFormat, split: Split) -> Iterator[PromptRecord]:
    table = rows.open_table(split, format.data)
    if table is None:
        yield from (PromptRecord(row, _recover_prompt(row, False), {}) for row in format.read(split))
        return
    is_chat = isinstance(format.choose_fields(table, split), fields.ChatFields)
    for row, stored in zip(format.read(split), table.rows(), strict=True):
        cells = zip(map(str, table.columns), stored.values, strict=True)
        columns = {name: cell for name, cell in cells if name not in _RESERVED}
        yield PromptRecord(row, _recover_prompt(row, is_chat), columns)
