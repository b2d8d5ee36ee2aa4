"""Where a table starts below its title, and whether its first row holds column names."""

import statistics
from collections import Counter

from trainer.config import Data
from trainer.data import column_names
from trainer.data.readers.cells import is_categorical, is_number, is_numeric, shorten
from trainer.errors import UserError

Rows = list[list[str]]  # A table's first rows that are not empty, as stripped texts.


def filled(row: list[str]) -> int:
    return len(row) - row.count("")


def column(rows: Rows, index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row) and row[index]]


def _is_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 4 and cell[-1:] not in (".", "!") and not is_number(cell)


def known_names(rows: Rows, data: Data) -> list[int]:
    """How many known column names each early row holds. A label such as "question" occurs again below."""
    counts = []
    for at, row in enumerate(rows[:20]):
        known = [index for index, cell in enumerate(row) if column_names.is_known(cell, data)]
        below = [other for other in rows[at:] if known and set(other) != set(row)]
        count = sum(row[index] not in column(below, index) for index in known)
        counts.append(count if count > 1 or filled(row) - sum(map(_is_name, filter(None, row))) < 2 else 0)
    return counts or [0]


def find_header(rows: Rows, numbers: list[int], data: Data, place: str) -> int | None:
    """The position of the header among the rows, whose line numbers are given. None if there is none."""
    if data.header is False:
        return None
    if not isinstance(data.header, bool | None):
        if data.header not in numbers:
            raise UserError(f"Data.header is {data.header}, but {place}{data.header} holds no column names.")
        return numbers.index(data.header)
    known = known_names(rows, data)
    usual = max(statistics.multimode(map(filled, rows)))
    # A title ends at the first row of several cells, or at an empty line if it has several itself.
    first_wide = next((at for at, row in enumerate(rows[:20]) if filled(row) >= min(usual, 2)), 0)
    below_gap = [at for at in range(1, min(len(rows) - 1, 20)) if numbers[at] > numbers[at - 1] + 1]
    if data.header:
        # A line of one cell cannot head a table of several, so the table starts below it.
        return first_wide if known[first_wide] > 1 or first_wide in below_gap else 0
    if known[first_wide] and any(column_names.is_chosen(cell, data) for cell in rows[first_wide]):
        return first_wide
    starts = [
        at
        for at in (*reversed([at for at in below_gap if at < 6]), first_wide, 0)
        if (usual > 1 or not at) and all(map(_is_name, rows[at]))
    ]
    starts = [at for at in starts if known[at] or _is_header(rows[at], rows[at + 1 :])]
    start = known.index(max(known)) if max(known) > 1 else next(iter(starts), 0)
    verdict = known[start] > 1 or start in starts or _is_header(rows[0], rows[1:])
    wide_above = [row for row in rows[:start] if filled(row) >= max(usual, 2)]
    if verdict is None or not _are_titles(wide_above, rows[start], rows[start + 1 :], start in below_gap):
        problem = f"{place}{numbers[start]}: {shorten(rows[start])} could be column names or an example"
        below_title = (
            f", Data.header={numbers[start]} if the lines above this one are a title" if start else ""
        )
        raise UserError(
            f"{problem}. Set Data.header=True if the table starts with names{below_title}, "
            "or Data.header=False."
        )
    return start if verdict else None


def _are_titles(above: Rows, header: list[str], body: Rows, has_gap: bool) -> bool:
    """Whether rows as wide as the table can be left out above its header, with no example among them."""
    if not above:
        return True
    if any(_fit_labels(header, body)) or any(_is_example(row, body) for row in above):
        return False
    are_unlike_rows = all(row[0].endswith(":") or not all(_fit_labels(row, body)) for row in above)
    return are_unlike_rows and (has_gap or len(above) == 1 or all(row[0].endswith(":") for row in above))


def _fit_labels(row: list[str], body: Rows) -> list[bool]:
    """For each cell above a column of labels or numbers, whether it could be one of them."""
    cells = [(cell, column(body, index)) for index, cell in enumerate(row) if cell]
    return [
        cell in values or is_number(cell)
        for cell, values in cells
        if values and (is_categorical(values) or is_numeric(values))
    ]


def _is_example(row: list[str], body: Rows) -> bool:
    """Whether a row holds a sentence or a label, and no cell that is out of place, as a title's are."""
    cells = [(cell, column(body, index)) for index, cell in enumerate(row) if cell]
    return all(_fit_labels(row, body)) and any(
        cell in values or cell.count(" ") > 3 or cell[-1] in ".!?" for cell, values in cells
    )


def _is_header(row: list[str], below: Rows) -> bool | None:
    """Whether an unfamiliar row differs from those below it as a header does. None when unclear."""
    body = [other for other in below if other != row]
    cells = [(cell, column(body, index)) for index, cell in enumerate(row) if cell]
    above_numbers = [cell for cell, values in cells if is_numeric(values)]
    above_texts = [(cell, values) for cell, values in cells if values and not is_numeric(values)]
    heads = [cell for cell, _ in cells]
    if len(heads) > 1 and heads == [str(index) for index in range(len(heads))]:
        return bool(above_texts)  # A data frame's default names.
    if any(map(is_number, above_numbers)) or any(cell in values for cell, values in cells):
        return False
    if any(cell.upper() not in ("NA", "N/A", "NAN") for cell in above_numbers):
        return True
    named = all(map(_is_name, heads))
    terse = named and any(
        statistics.median(value.count(" ") for value in values) >= cell.count(" ") + 2
        or statistics.median(map(len, values)) >= 2 * len(cell) + 4
        for cell, values in above_texts
    )
    single_words = terse and " " not in "".join(heads)
    # A first label that no other row has is a column name only if all other labels do repeat.
    rarest = [min(Counter(values).values()) for _, values in above_texts if is_categorical(values)]
    unlike_labels = max(rarest, default=0) >= (2 if named else 5)
    if (named and unlike_labels) or (single_words and len(heads) > 1):
        return True
    unclear = single_words if max(map(filled, [row, *body])) == 1 else terse or unlike_labels
    return None if unclear else False
