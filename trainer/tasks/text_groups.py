"""A table's records as texts to embed together: an anchor, its partner, and negatives or a score."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trainer.config import Data
from trainer.data import readers
from trainer.data.readers import names
from trainer.data.readers.cells import as_text, is_number, shorten
from trainer.data.readers.columns import listing
from trainer.errors import UserError
from trainer.tasks import rows
from trainer.tasks.columns import Columns, Needs, choose_columns
from trainer.tasks.columns.contents import Column
from trainer.tasks.split import Split

_ANCHORS = ("anchor", "query", "question")
_POSITIVES = ("positive", "positives", "pos", "answer", "passage", "document")
_NEGATIVE = re.compile(r"(hard_)?(negative.*|negs?(_?\d+)?)")
_SCORES = ("score", "similarity", "similarity_score", "relatedness_score")
_MAYBE_SCORES = ("label", "quality", "is_duplicate")
_FORMS = 'Give it "anchor" and "positive", with any "negative" columns, or two texts and a "score".'
_LIST_IN_A_CELL = re.compile(r"""\s*\[\s*['"].*['"]\s*\]\s*""", re.DOTALL)


class TextGroup(NamedTuple):
    texts: list[str]  # the anchor, its partner, then any negatives
    score: float | None
    where: str


@dataclass(frozen=True)
class GroupColumns:
    anchor: Column
    partner: Column
    negatives: list[Column]
    score: Column | None

    def by_role(self) -> dict[str, list[Column]]:
        if self.score:
            return {"texts": [self.anchor, self.partner], "score": [self.score]}
        return {"anchor": [self.anchor], "positive": [self.partner]} | (
            {"negatives": self.negatives} if self.negatives else {}
        )


def _chosen(
    columns: list[Column], wanted: str | int | None, parameter: str, keys: tuple[str, ...]
) -> Column | None:
    if wanted is not None:
        return columns[readers.find_column(columns[0].table, wanted, parameter)]
    return next((column for key in keys for column in columns if column.key == key), None)


def _is_negative(column: Column) -> bool:
    about_negatives = names.is_identifier(column.name) or column.key.endswith(("ids", "score", "scores"))
    return bool(_NEGATIVE.fullmatch(column.key)) and not about_negatives


def _check_is_score(column: Column) -> None:
    """Classes such as entailment, neutral and contradiction are numbered in no order of likeness."""
    has_fractions = any(is_number(value) and not value.lstrip("+-").isdecimal() for value in column.values)
    is_clear = column.key in _SCORES or has_fractions or column.yes_or_no
    if not is_clear or column.index in column.table.class_names:
        raise UserError(
            f"{column.table.path}: {column.title} may hold classes, not scores that rise with likeness. "
            f"If they do, set Data.label_column to it. Otherwise remove it. {_FORMS}"
        )


def group_columns(table: readers.Table, split: Split, data: Data) -> GroupColumns:
    if isinstance(data.label_column, list | tuple):
        raise UserError("Data.label_column is a list, but a pair has one score. Name that column.")
    columns = [Column(table, index) for index in range(len(table.columns))]
    anchor = _chosen(columns, data.text_column, "Data.text_column", _ANCHORS)
    partner = _chosen(columns, data.pair_column, "Data.pair_column", _POSITIVES)
    negatives = [column for column in columns if _is_negative(column) and column not in (anchor, partner)]
    score = _chosen(
        columns, data.label_column, "Data.label_column", () if negatives else _SCORES + _MAYBE_SCORES
    )
    if anchor is None or partner is None:
        # Two texts with no telling names need not mean the same, so they must come with a score.
        try:
            found = choose_columns(table, split, Needs(data, label="required", pair=True))
        except UserError as error:
            raise UserError(f"{table.path} has no pairs to embed. {_FORMS} {listing(table)}") from error
        if found.pair is None or negatives:
            raise UserError(f"{table.path} has no pairs to embed. {_FORMS} {listing(table)}")
        anchor, partner, score = (columns[index] for index in (found.text, found.pair, found.labels[0]))
    if score and negatives:
        raise UserError(
            f"{table.path} has negatives, which scored pairs cannot use. Unset Data.label_column."
        )
    if score and data.label_column is None:
        _check_is_score(score)
    split.columns = Columns(anchor.index, partner.index, (score.index,) if score else ()).record(table)
    split.header = list(table.columns) if table.has_header else []
    return GroupColumns(anchor, partner, negatives, score)


def column_to_embed(split: Split, data: Data) -> str | int | None:
    """For predicting. None leaves the choice to the usual rules."""
    if data.text_column is not None or not readers.holds_records(split.path, data):
        return data.text_column
    columns = readers.open_table(split.path, data).columns
    return next((name for name in columns if names.key(name) == "anchor"), None)


def _texts_in(row: readers.Row, column: Column) -> list[str]:
    cell = row.values[column.index]
    items = cell if isinstance(cell, list | tuple) else [cell]
    is_printed_list = isinstance(cell, str) and _LIST_IN_A_CELL.fullmatch(cell)
    if is_printed_list or any(isinstance(item, list | tuple | dict) for item in items):
        raise UserError(
            f"{row.where}: {column.title} holds {shorten(cell)}, not a text or a list of texts. "
            "Use JSON Lines or Parquet for lists, or a column for each text."
        )
    return [text for text in map(as_text, items) if text.strip()]


def _score(row: readers.Row, column: Column) -> float:
    words = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
    written = as_text(row.values[column.index]).strip().lower()
    return words[written] if written in words else readers.number_of(row, column.index)


def text_groups(split: Split, data: Data) -> Iterator[TextGroup]:
    table = readers.open_table(split.path, data)
    found = group_columns(table, split, data)
    roles = found.by_role()
    description = "; ".join(f"{role}: {', '.join(each.title for each in roles[role])}" for role in roles)
    needed = [found.anchor, found.partner, *filter(None, [found.score])]
    for row in rows.rows_of(
        table, split, description, [each.index for role in roles.values() for each in role]
    ):
        cells = [_texts_in(row, column) for column in needed]
        for column, texts in zip(needed, cells, strict=True):
            if len(texts) > 1:
                raise UserError(
                    f"{row.where}: {column.title} holds {len(texts)} values. Give each a row of its own."
                )
            if not texts and not data.skip_unlabelled:
                raise UserError(
                    f"{row.where}: {column.title} is empty. Fill it in, or set Data.skip_unlabelled=True."
                )
        if not all(cells):
            split.remarks["skipped: a text or the score is missing"] += 1
            continue
        negatives = [text for column in found.negatives for text in _texts_in(row, column)]
        score = _score(row, found.score) if found.score else None
        yield TextGroup([*cells[0], *cells[1], *negatives], score, row.where)
