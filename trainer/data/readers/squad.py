"""Questions about a passage: SQuAD's nested JSON, or flat records."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainer.config import Data
from trainer.data import column_names
from trainer.data.readers.cells import as_list, as_text, parse_literal, short_repr, text_of
from trainer.data.readers.columns import describe_columns, find_optional_column, find_required_column
from trainer.data.readers.table import Table, open_table
from trainer.errors import UserError


class Question(NamedTuple):
    id: str
    question: str
    context: str
    answers: list[tuple[str, int]] | None  # Text and start. Empty: unanswerable. None: not given.
    where: str
    place: int = 0  # Like `Row.place`. In SQuAD's nested layout, each question counts as a row.
    read_as: str = ""  # Which columns were used, for the summary.


def read_questions(path: str, data: Data, keep_blank: bool = False) -> Iterator[Question]:
    table = open_table(path, data)
    is_nested = not {"paragraphs", "qas"}.isdisjoint(map(column_names.key, table.columns))
    return _read_nested(table) if is_nested else _read_flat(table, data, keep_blank)


def _require_field(record: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(key), kind):
        raise UserError(f'{where}: expected "{key}" in {short_repr(record)}, as in the layout of SQuAD.')
    return record[key]


def _read_nested(table: Table) -> Iterator[Question]:
    number = 0
    for row in table.rows():
        record = dict(zip(map(column_names.key, table.columns), row.values, strict=True))
        paragraphs = [record] if "qas" in record else _require_field(record, "paragraphs", list, row.where)
        for paragraph in paragraphs:
            context = _require_field(paragraph, "context", str, row.where)
            for item in _require_field(paragraph, "qas", list, row.where):
                number += 1
                question = _require_field(item, "question", str, row.where)
                identifier = as_text(item.get("id")) or str(number)
                where = f"{row.where}, question {identifier}"
                given = [] if item.get("is_impossible") is True else item.get("answers")
                answers = _read_answers(given, context, where)
                yield Question(identifier, question, context, answers, where, number)
    if not number:
        raise UserError(f"{table.path} holds no questions. Save or export it again.")


def _read_flat(table: Table, data: Data, keep_blank: bool) -> Iterator[Question]:
    question_at = find_required_column(table, data.text_column, "Data.text_column", column_names.QUESTION)
    context_at = find_required_column(table, data.pair_column, "Data.pair_column", column_names.CONTEXT)
    names_answers = isinstance(data.label_column, str | int) and table.path != data.predict
    wanted = data.label_column if names_answers else None
    answers_at = find_optional_column(table, wanted, "Data.label_column", column_names.ANSWERS)
    keys = {column_names.key(name): index for index, name in enumerate(table.columns)}
    id_at = next((keys[name] for name in ("id", "qid", "question_id") if name in keys), None)
    start_at = keys.get("answer_start")
    read_as = describe_columns(
        table, id=id_at, question=question_at, context=context_at, answers=answers_at, start=start_at
    )
    for number, row in enumerate(table.rows(keep_blank), 1):
        context = text_of(row, context_at)
        cell = None if answers_at is None else row.values[answers_at]
        if isinstance(cell, str) and cell.startswith(("{", "[{", "['", '["', "[]")):
            cell = parse_literal(cell)
        elif start_at is not None and not isinstance(cell, dict | None):
            cell = {"text": cell, "answer_start": row.values[start_at]}
        identifier = ("" if id_at is None else text_of(row, id_at)) or str(number)
        answers = _read_answers(cell, context, row.where)
        yield Question(identifier, text_of(row, question_at), context, answers, row.where, row.place, read_as)


def _read_answers(value: Any, context: str, where: str) -> list[tuple[str, int]] | None:
    """A given start is passed on unchecked, since the task compares it with the context."""
    if value is None:
        return None
    answers = []
    for item in as_list(value):
        record = item if isinstance(item, dict) else {"text": item}
        texts = as_list(record.get("text"))
        given = record.get("answer_start")
        starts = [None] * len(texts) if given is None else as_list(given)
        if len(starts) != len(texts) or any(isinstance(text, list | dict | None) for text in texts):
            raise UserError(
                f'{where}: give each answer a "text" and an "answer_start", not {short_repr(item)}.'
            )
        for text, start in zip(map(as_text, texts), map(as_text, starts), strict=True):
            if text.strip():
                answers.append((text, _find_start(text, start.strip(), context, where)))
    return answers


def _find_start(text: str, typed: str, context: str, where: str) -> int:
    if typed and not re.fullmatch(r"-?\d{1,10}(\.0)?", typed):
        raise UserError(f"{where}: answer_start is {short_repr(typed)}, but must be a character's position.")
    if not typed and text not in context:
        raise UserError(f"{where}: the answer {short_repr(text)} is not in the context. Copy it exactly.")
    return int(float(typed)) if typed else context.index(text)
