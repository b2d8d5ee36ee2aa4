"""Reads a table's rows, or a file's lines, as texts with their targets."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainer import config
from trainer.data import readers
from trainer.data.formats.column_choice import Needs, choose_columns
from trainer.data.formats.columns import Columns
from trainer.data.formats.texts import Text
from trainer.data.readers.columns import Column, describe_roles
from trainer.data.split import Split
from trainer.errors import UserError

CUT = "cut at Data.max_length"


class TextRow(NamedTuple):
    text: Text
    target: Any  # a label, a list of labels, a number or a text; None when there is none
    where: str


def join_pair(text: Text) -> str:
    return text if isinstance(text, str) else " | ".join(text)


def rows_with_roles(
    table: readers.Table, split: Split, roles: dict[str, list[Column]]
) -> Iterator[readers.Row]:
    """Yields the rows, and notes in `split` how they were read and which column has which role."""
    split.read_as = f"{table.description}; {describe_roles(table, roles, split.other_role)}"
    yield from table.rows(keep_blank=split.keeps_blank_rows)
    split.remarks.update({f"skipped: {reason}": count for reason, count in table.skipped.items()})


def text_in(row: readers.Row, columns: Columns, prefix: str) -> Text:
    text = prefix + readers.text_of(row, columns.text)
    return text if columns.pair is None else (text, readers.text_of(row, columns.pair))


def open_table(split: Split, data: config.Data) -> readers.Table | None:
    """The split's table, or None if it is lines of plain text."""
    if split.target_path or not readers.holds_records(split.path, data):
        return None
    return readers.open_table(split.path, data)


def read_texts(split: Split, data: config.Data) -> Iterator[TextRow]:
    """The rows of a table, or the lines of plain text. Only lines with a parallel file have targets."""
    if table := open_table(split, data):
        columns = choose_columns(table, split, Needs(data))
        found = rows_with_roles(table, split, columns.by_role(table))
        return (TextRow(text_in(row, columns, data.prefix), None, row.where) for row in found)
    if split.target_path:
        return _read_parallel(split, split.target_path, data)
    split.read_as = "plain text"
    return (TextRow(data.prefix + line, None, where) for line, where in readers.read_lines(split.path, data))


def _read_parallel(split: Split, target_path: str, data: config.Data) -> Iterator[TextRow]:
    """Pairs the lines of two parallel text files, as translation data is often stored."""
    split.read_as = f"plain text, line by line with {target_path}"
    sources = readers.read_lines(split.path, data)
    targets = readers.read_lines(target_path, data)
    for source, target in itertools.zip_longest(sources, targets):
        if source and target:
            yield TextRow(data.prefix + source[0], target[0], source[1])
        elif (source or target)[0].strip():
            raise UserError(
                f"{(source or target)[1]} has no partner: {split.path} and {target_path} "
                "must have the same number of lines."
            )
