"""Finding a table's columns by name or index, and naming them in messages."""

import json
from collections.abc import Sequence
from typing import Any

from trainer.data import column_names
from trainer.data.readers.cells import shorten
from trainer.data.readers.table import Table
from trainer.errors import UserError, suggestion


def title(table: Table, index: int) -> str:
    return f'"{table.columns[index]}"' if table.has_header and table.columns[index] else f"column {index}"


def listing(table: Table) -> str:
    first = table.sample()[0].values
    shown = [f"{title(table, index)} ({shorten(value)})" for index, value in enumerate(first[:30])]
    return f"Its columns are: {', '.join(shown)}{', ...' if len(first) > 30 else ''}."


def not_used(table: Table, used: Sequence[int | None]) -> str:
    """For the summary: the other columns, after a semicolon. Empty if there are none."""
    others = [title(table, index) for index in range(len(table.columns)) if index not in used]
    more = f" and {len(others) - 30:,} more" if len(others) > 30 else ""
    return f"; not used: {', '.join(others[:30])}{more}" if others else ""


def roles(table: Table, **indices: int | None) -> str:
    """For the summary: the column that each role has, then those not used."""
    used = [f"{role}: {title(table, index)}" for role, index in indices.items() if index is not None]
    return "; ".join(used) + not_used(table, list(indices.values()))


def matches(table: Table, wanted: str | int) -> list[int]:
    if isinstance(wanted, str):
        for form in (str, column_names.fold, column_names.key):
            found = [i for i, name in enumerate(table.columns) if form(name) == form(wanted)]
            if found and (form(wanted) or form is str):
                return found
        if not wanted.strip().isdecimal():
            return []
    return [int(wanted)] if 0 <= int(wanted) < len(table.columns) else []


def find_column(table: Table, wanted: str | int, parameter: str) -> int:
    """A column by name, ignoring case and stray spaces, or by its index from 0."""
    found = matches(table, wanted)
    if len(found) == 1:
        return found[0]
    if found:
        remedy = f"has several of that name. Use an index: one of {found}."
    elif isinstance(wanted, int):
        remedy = f"has no such column. Indices run from 0 to {len(table.columns) - 1}."
    elif table.has_header:
        remedy = f"has no such column. {suggestion(wanted, table.columns)}"
    else:
        remedy = "has no such column. It was read with no header: use an index, or set Data.header=True."
    raise UserError(
        f"{parameter} is {json.dumps(wanted, ensure_ascii=False)}, but {table.path} {remedy} {listing(table)}"
    )


def named_column(table: Table, wanted: Any, parameter: str, tiers: column_names.Tiers) -> int | None:
    """The column that a setting names, or else the one with the likeliest of the usual names."""
    if wanted is not None:
        return find_column(table, wanted, parameter)
    by_tier = ([name for name in table.columns if column_names.key(name) in tier] for tier in tiers)
    found = next(filter(None, by_tier), [])
    if len(found) > 1:
        raise UserError(f"{table.path}: set {parameter} to {' or '.join(found)}.")
    return table.columns.index(found[0]) if found else None


def needed_column(table: Table, wanted: Any, parameter: str, tiers: column_names.Tiers) -> int:
    if (index := named_column(table, wanted, parameter, tiers)) is None:
        raise UserError(f'{table.path} has no "{min(tiers[0])}" column. Set {parameter}. {listing(table)}')
    return index
