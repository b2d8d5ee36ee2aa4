"""A prompt with its row's other columns, which the reward functions get."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from trainer.config import Data
from trainer.data.dataset import SOURCE
from trainer.data.examples import Examples
from trainer.data.formats import fields, rows
from trainer.data.formats.chat import Conversation, Message
from trainer.data.readers import Table
from trainer.data.split import Split
from trainer.tasks.causal_lm.formats import PromptFormat

# The token cache holds each row as JSON, so a step reads its rows as it reads their tokens.
ROW_STREAM = "row"
ROW_BYTES = f"{ROW_STREAM}/bytes"
# These would collide with the arguments that every reward function gets.
_RESERVED = ("prompt", "prompts", "completions", "completion_ids", "trainer_state")


class Row(NamedTuple):
    """What the rewards get of a record."""

    prompt: str | list[Message]
    columns: dict[str, Any]
    where: str


class PromptRecord(NamedTuple):
    model_input: rows.TextRow
    prompt: str | list[Message]  # in the file's own form, even if the model gets a text as a user's turn
    columns: dict[str, Any]
    number: int  # of the row in its file, from 1

    def to_bytes(self) -> bytes:
        """It names no file, since a run must resume after its data has been moved."""
        return json.dumps([self.prompt, self.columns, self.number], default=str).encode()

    def as_stored(self) -> Row:
        """Evaluation must give the rewards the same values that training gets from the token cache."""
        prompt, columns, _ = json.loads(self.to_bytes())
        return Row(prompt, columns, self.model_input.where)


def decode_rows(examples: Examples, data: Data) -> Iterator[Row]:
    paths = list(data.mixture or [str(data.train)])
    for example in examples.one_by_one():
        prompt, columns, number = json.loads(example[ROW_BYTES].astype(np.uint8).tobytes())
        yield Row(prompt, columns, f"row {number} of {paths[int(example.get(SOURCE, 0))]}")


def without_rows(examples: Examples) -> Examples:
    """The devices must not get the rows."""
    kept = {name: values for name, values in examples.fields.items() if name != ROW_BYTES}
    return Examples(kept, {name: sizes for name, sizes in examples.lengths.items() if name != ROW_STREAM})


def _recover_prompt(row: rows.TextRow, is_chat: bool, prefix: str) -> str | list[Message]:
    if not isinstance(row.target, Conversation):
        return str(rows.join_pair(row.text)).removeprefix(prefix)
    messages = row.target.messages
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    return asked if is_chat else str(asked[-1]["content"]).removeprefix(prefix)


def _read_columns(table: Table) -> Iterator[dict[str, Any]]:
    for row in table.rows():
        cells = zip(map(str, table.columns), row.values, strict=True)
        yield {name: cell for name, cell in cells if name not in _RESERVED}


def read_records(format: PromptFormat, split: Split) -> Iterator[PromptRecord]:
    split.other_role = "for the rewards"
    table = rows.open_table(split, format.data)
    is_chat = table is not None and isinstance(format.choose_fields(table, split), fields.ChatFields)
    columns = _read_columns(table) if table else itertools.repeat({})
    for number, row in enumerate(format.read(split), 1):
        yield PromptRecord(row, _recover_prompt(row, is_chat, format.data.prefix), next(columns), number)
