"""What a classification row's label cells say."""

import re
from typing import Any

from trainer import config
from trainer.data import readers
from trainer.data.formats.columns import Columns
from trainer.data.readers.cells import YES_NO_VALUES, parse_flat_list
from trainer.errors import UserError

_WRITTEN_LIST = re.compile(r"""\[\s*((['"]).*\2|[\d, ]*)\s*\]""")
_BRACKETED = re.compile(r"\[([^][]*)\]")


def _listed(cell: Any, separator: str | None) -> list[Any] | None:
    """The labels of a cell that holds several, else None."""
    if isinstance(cell, list):
        return cell
    if isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell.strip()):  # as a data frame saves a list
        # Backslashes stay as typed, since trained models have stored their class names that way.
        return parse_flat_list(cell.replace("\\", "\\\\"))
    return str("" if cell is None else cell).split(separator) if separator else None


def numbers_in(cell: Any, separator: str | None) -> list[float] | None:
    """The items of a cell that lists only numbers, or only true and false. Else None."""
    if isinstance(cell, str) and (written := _BRACKETED.fullmatch(cell.strip())):
        items = re.findall(r"[^\s,;]+", written[1])
    elif isinstance(cell, str) and separator:
        items = cell.split(separator)
    elif isinstance(cell, list):
        items = cell
    else:
        return None
    try:
        return [float({"true": "1", "false": "0"}.get(str(item).lower(), str(item))) for item in items]
    except ValueError:
        return None


def labels_in(
    row: readers.Row, table: readers.Table, columns: Columns, options: config.Classification
) -> str | list[str] | None:
    """One label, a list of labels, or None for an empty cell."""
    if len(columns.labels) > 1:
        return [table.columns[index] for index in columns.labels if _is_marked(row, table, index)]
    cell = row.values[columns.labels[0]]
    listed = _listed(cell, options.label_separator)
    if any(isinstance(item, list | dict) for item in listed or [cell]) and listed != []:
        raise UserError(f"{row.where}: the label is a nested value. Give a name, a number or a list of them.")
    if listed is None:
        return readers.label_of(cell)
    return list(dict.fromkeys(label for item in listed if (label := readers.label_of(item)) is not None))


def _is_marked(row: readers.Row, table: readers.Table, index: int) -> bool:
    mark = (readers.label_of(row.values[index]) or "0").lower()
    if mark not in YES_NO_VALUES:
        raise UserError(
            f"{row.where}: {table.columns[index]!r} is {mark!r}. Each label column must hold 0 or 1."
        )
    return YES_NO_VALUES[mark] == 1
