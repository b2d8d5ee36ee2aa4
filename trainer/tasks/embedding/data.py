"""A table's records as texts to embed together: an anchor, its partner, and negatives or a score."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainer.config import Data
from trainer.data import column_names, readers
from trainer.data.formats import rows
from trainer.data.formats.column_choice import Needs, choose_columns
from trainer.data.formats.columns import Columns, remember_columns
from trainer.data.readers.cells import as_list, as_text, short_repr
from trainer.data.readers.columns import (
    Column,
    describe_sample,
    find_column,
    find_first_named,
    find_named,
    list_columns,
    match_columns,
)
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.labels.missing import refuse_unless_skipping
from trainer.tasks.embedding import score_columns

_QUERIES = ("query", "question")
_ANCHORS = ("anchor", *_QUERIES)
_PARTNERS = ("positive", "positives", "pos", "answer", "passage", "document")
_CANDIDATES = ("passages", "documents", "docs", "doc")  # These are partners only beside scores.
_DOCUMENTS = ("text", "document", "passage", "content", "contents", "body", "positive", "answer")
_POSITIVE = re.compile(r"(positives?|pos)(_?\d+)?")
_NEGATIVE = re.compile(r"(hard_)?(negative.*|negs?(_?\d+)?)")
_FORMS = 'Give it "anchor" and "positive", with any "negative" columns, or two texts and a "score".'
_LIST_IN_A_CELL = re.compile(r"""\s*\[\s*['"].*['"]\s*\]\s*""", re.DOTALL)


class TextGroup(NamedTuple):
    texts: list[str]  # the anchor, its partner, then any negatives
    score: float | None  # higher for texts that are more alike
    where: str
    is_symmetric: bool = False  # true unless one text is a query for the other


class Document(NamedTuple):
    """A text of Data.corpus."""

    text: str


@dataclasses.dataclass(frozen=True)
class GroupColumns:
    anchor: Column
    partners: list[Column]
    negatives: list[Column]
    score: Column | None
    is_reversed: bool  # true if a lower score means more similar, as for a distance

    def by_role(self) -> dict[str, list[Column]]:
        if self.score:
            role = "distance" if self.is_reversed else "score"
            return {"texts": [self.anchor, *self.partners], role: [self.score]}
        return {"anchor": [self.anchor], "positive": self.partners, "negatives": self.negatives}

    @property
    def is_symmetric(self) -> bool:
        return self.score is not None and self.anchor.key not in _QUERIES


def _find_column(
    columns: list[Column], wanted: str | int | None, parameter: str, keys: tuple[str, ...]
) -> Column | None:
    if wanted is not None:
        return find_column(columns, wanted, parameter)
    return find_first_named(columns, keys)


def _is_negative(column: Column) -> bool:
    about_negatives = (
        column_names.is_identifier(column.name)
        or column.key.endswith(("ids", "score", "scores"))
        or score_columns.is_distance(column)
    )
    return bool(_NEGATIVE.fullmatch(column.key)) and not about_negatives


def _choose_partners(columns: list[Column], data: Data) -> list[Column]:
    # A column of numbers that is named "pos" holds positions.
    positives = [column for column in columns if _POSITIVE.fullmatch(column.key) and not column.numeric]
    if positives and data.pair_column is None:
        return positives
    partner = _find_column(columns, data.pair_column, "Data.pair_column", _PARTNERS)
    return [partner] if partner else []


def _choose_scored_pair(
    columns: list[Column], score: Column | None, has_negatives: bool, split: Split, data: Data
) -> list[Column]:
    """Finds two texts and a score, for a table whose columns do not have the usual names."""
    table = columns[0].table
    refusal = UserError(f"{table.path} has no pairs to embed. {_FORMS} {describe_sample(table)}")
    if has_negatives or isinstance(data.label_column, list | tuple):
        raise refusal
    if score and score.key not in score_columns.SIMILARITIES + score_columns.MAYBE_SCORES:
        # `choose_columns` does not know this name.
        data = dataclasses.replace(data, label_column=score.index)
    try:
        found = choose_columns(table, split, Needs(data, label="required", pair=True))
    except UserError as error:
        raise refusal from error
    if found.pair is None:
        raise refusal
    return [columns[index] for index in (found.text, found.pair, found.labels[0])]


def _choose_score(
    columns: list[Column], others: list[Column], has_negatives: bool, data: Data
) -> Column | None:
    """`others` are the columns that hold none of the texts."""
    if data.label_column is None:
        return score_columns.find_score(others, has_negatives)
    if not isinstance(data.label_column, list | tuple):
        return _find_column(columns, data.label_column, "Data.label_column", ())
    if data.label_column:
        raise UserError("Data.label_column is a list, but a pair has one score. Name that column.")
    return None


def group_columns(
    table: readers.Table, split: Split, data: Data, higher_is_closer: bool | None
) -> GroupColumns:
    columns = list_columns(table)
    anchor = _find_column(columns, data.text_column, "Data.text_column", _ANCHORS)
    partners = [column for column in _choose_partners(columns, data) if column is not anchor]
    others = [column for column in columns if column not in (anchor, *partners)]
    negatives = list(filter(_is_negative, others))
    others = [column for column in others if column not in negatives]
    score = _choose_score(columns, others, bool(negatives), data)
    if score and not partners:
        partners = [column for column in others if column.key in _CANDIDATES][:1]
    is_guessed = data.label_column is None
    if anchor is None or not partners:
        anchor, partner, score = _choose_scored_pair(columns, score, bool(negatives), split, data)
        partners = [partner]
    if is_guessed and score:
        score_columns.check_is_score(score)
        if score_columns.is_judgement(score) and score_columns.approves_every_pair(score):
            score = None
    elif is_guessed and not negatives and not _POSITIVE.fullmatch(partners[0].key):
        score_columns.refuse_possible_judgements(others)
    if score and negatives:
        raise UserError(
            f"{table.path} has negatives, which pairs that are scored by {score.title} cannot use. "
            f"Remove one or the other. {score_columns.UNSCORED}"
        )
    remember_columns(split, table, Columns(anchor.index, partners[0].index, (score.index,) if score else ()))
    if higher_is_closer is None:
        higher_is_closer = not (score and score_columns.is_lower_closer(score))
    return GroupColumns(anchor, partners, negatives, score, is_reversed=not higher_is_closer)


def column_to_embed(split: Split, data: Data) -> str | int | None:
    """The column that predict embeds. With None, it is chosen as for any other task."""
    if data.text_column is not None or not readers.holds_records(split.path, data):
        return data.text_column
    anchor = find_first_named(list_columns(readers.open_table(split.path, data)), ["anchor"])
    return anchor.name if anchor else None


def _read_texts(row: readers.Row, column: Column) -> list[str]:
    cell = row.values[column.index]
    items = as_list(cell)
    is_printed_list = isinstance(cell, str) and _LIST_IN_A_CELL.fullmatch(cell)
    if is_printed_list or any(isinstance(item, list | tuple | dict) for item in items):
        raise UserError(
            f"{row.where}: {column.title} holds {short_repr(cell)}, not a text or a list of texts. "
            "Use JSON Lines or Parquet for lists, or a column for each text."
        )
    return [text for text in map(as_text, items) if text.strip()]


def _score_partners(row: readers.Row, found: GroupColumns, partners: int) -> list[float | None]:
    if found.score is None:
        return [None] * partners
    scores = score_columns.read_scores(row, found.score)
    if not isinstance(row.values[found.score.index], list | tuple):
        scores *= partners
    if len(scores) != partners:
        raise UserError(
            f"{row.where}: {found.score.title} holds {len(scores)} scores for {partners} texts. "
            "Give each text one score."
        )
    return [-score if found.is_reversed else score for score in scores]


def text_groups(split: Split, data: Data, higher_is_closer: bool | None) -> Iterator[TextGroup]:
    """A row with several partners gives a group for each, as if each had a row of its own."""
    table = readers.open_table(split.path, data)
    found = group_columns(table, split, data, higher_is_closer)
    for row in rows.rows_with_roles(table, split, found.by_role()):
        anchors = _read_texts(row, found.anchor)
        if len(anchors) > 1:
            raise UserError(
                f"{row.where}: {found.anchor.title} holds {len(anchors)} values. Give each a row of its own."
            )
        partners = [text for column in found.partners for text in _read_texts(row, column)]
        needed = {found.anchor: anchors, found.partners[0]: partners}
        if found.score:
            needed[found.score] = _read_texts(row, found.score)
        empty = next((column for column, texts in needed.items() if not texts), None)
        if empty:
            refuse_unless_skipping(f"{row.where}: {empty.title} is empty.", data)
            split.remarks["skipped: a text or the score is missing"] += 1
            continue
        negatives = [text for column in found.negatives for text in _read_texts(row, column)]
        for partner, score in zip(partners, _score_partners(row, found, len(partners)), strict=True):
            yield TextGroup([*anchors, partner, *negatives], score, row.where, found.is_symmetric)


def read_documents(split: Split, data: Data) -> Iterator[Document]:
    """The texts of a table's column, or the lines of a text file."""
    if table := rows.open_table(split, data):
        columns = list_columns(table)
        named = match_columns(columns, data.pair_column) if isinstance(data.pair_column, str) else []
        found = named or find_named(columns, _DOCUMENTS) or [each for each in columns if not each.is_id]
        if not found or (len(found) > 1 and found[0].key not in _DOCUMENTS):
            raise UserError(
                f'{table.path} needs a column named "text" for its documents. {describe_sample(table)}'
            )
        listed = rows.rows_with_roles(table, split, {"documents": found[:1]})
        texts = (text for row in listed for text in _read_texts(row, found[0]) or [""])
    else:
        texts = (line for line, _ in readers.read_lines(split.path, data))
    for text in texts:
        if text.strip():
            yield Document(text)
        else:
            split.remarks["skipped: empty"] += 1
