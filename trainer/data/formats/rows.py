"""Reads a table's rows, or a file's lines, as texts with their targets."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainer import config
from trainer.data import readers
from trainer.data.formats.columns import Columns, Needs, choose_columns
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
    split.read_as = f"{table.description}; {describe_roles(table, roles)}"
    yield from table.rows(keep_blank=split.keeps_blank_rows)
    split.remarks.update({f"skipped: {reason}": count for reason, count in table.skipped.items()})


def text_in(row: readers.Row, columns: Columns, prefix: str) -> Text:
    text = prefix + readers.text_of(row, columns.text)
    return text if columns.pair is None else (text, readers.text_of(row, columns.pair))


def _read_table_texts(
    table: readers.Table, split: Split, data: config.Data, **needs: Any
) -> Iterator[TextRow]:
    columns = choose_columns(table, split, Needs(data, **needs))
    for row in rows_with_roles(table, split, columns.by_role(table)):
        target = None if columns.target is None else readers.text_of(row, columns.target)
        yield TextRow(text_in(row, columns, data.prefix), target, row.where)


def read_texts(split: Split, data: config.Data, **needs: Any) -> Iterator[TextRow]:
    """The rows of a table, or the lines of plain text. `needs` are the fields of `Needs`."""
    if readers.holds_records(split.path, data):
        return _read_table_texts(readers.open_table(split.path, data), split, data, **needs)
    split.read_as = "plain text"
    return (TextRow(data.prefix + line, None, where) for line, where in readers.read_lines(split.path, data))


def read_parallel(split: Split, target_path: str, data: config.Data) -> Iterator[TextRow]:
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
