"""Sentences with a tag for each word: CoNLL columns, or records that hold lists."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import more_itertools

from trainer.config import Data
from trainer.data import column_names
from trainer.data.files.sources import source_files
from trainer.data.files.streams import detect_format
from trainer.data.readers.cells import as_text, label_of, parse_flat_list, short_repr
from trainer.data.readers.columns import describe_columns, find_optional_column, find_required_column
from trainer.data.readers.csv.dialect import BARE, LOOSE, Dialect, parse_delimiter
from trainer.data.readers.csv.grid import filled
from trainer.data.readers.in_memory import open_tables
from trainer.data.readers.json_records import is_json
from trainer.data.readers.table import Table, open_part
from trainer.data.readers.text import TextFile
from trainer.errors import UserError

_TAG = re.compile(r"O|[BIESLU]-\S+|[A-Z][A-Z$]{0,7}|\d+")
_COMMENT = re.compile(r"(# [\w. ]+ = |# new(doc|par))[^\t]*$")
# No space may follow the bracket, since `[ 1 ]` is a sentence of three words.
_LIST_START = re.compile(r"""\[(['"]|\d+[,\] ]|\])""")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's multi-word ranges and empty nodes.


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str] | None
    where: str
    place: int = 0  # Like `Row.place`.
    blank: bool = False
    read_as: str = ""  # Which columns were used, for the summary.
    tag_names: Sequence[str] = ()  # Those of a Parquet ClassLabel, in the order of its integers.
    text: str | None = None  # What the words were split from, unless they were given one by one.


def read_tagged(path: str, data: Data, keep_blank: bool = False) -> Iterator[Sentence]:
    if isinstance(data.label_column, list | tuple):
        raise UserError("Data.label_column is a list, but tagging takes one column of tags. Name that one.")
    found = False
    for place, sentence in enumerate(_read_path(path, data, keep_blank), 1):
        found = found or not sentence.blank
        if keep_blank or not sentence.blank:
            yield sentence._replace(place=place)
    if not found:
        raise UserError(f"{path} holds no sentences. Save or export it again.")


def _read_path(path: str, data: Data, keep_blank: bool) -> Iterator[Sentence]:
    if path in open_tables.get():
        yield from _read_records(Table(path, [open_tables.get()[path]]), data, keep_blank)
        return
    files = source_files(path)
    for file in files:
        yield from _read_file(file, path if len(files) == 1 else str(file), data, keep_blank)


def _read_file(file: Path, name: str, data: Data, keep_blank: bool) -> Iterator[Sentence]:
    text = TextFile(file, data) if detect_format(file) == "text" else None
    if text is None or is_json(text, data) or _is_table(text, data):
        if part := open_part(file, data):
            yield from _read_records(Table(name, [part]), data, keep_blank)
    elif layout := _detect_layout(text, data):
        yield from _read_columns(text, data, layout.delimiter, layout.width)
    else:
        for number, line in enumerate(more_itertools.rstrip(text.lines(), lambda line: not line.strip()), 1):
            words = line.split()
            yield Sentence(words, None, f"{text.name} line {number}", blank=not words, text=line)


def _is_table(text: TextFile, data: Data) -> bool:
    """A header above rows that each hold a whole sentence."""
    header, *lines = [line.strip() for line in text.head[:20]] or [""]
    named = any(column_names.is_known(cell.strip('"'), data) for cell in re.split("[\t,;]", header))
    return named and text.named_as_table and any(" " in line or "[" in line for line in lines)


def _read_records(table: Table, data: Data, keep_blank: bool) -> Iterator[Sentence]:
    if not table.has_header and all(isinstance(row.values[0], str) for row in table.sample[:1]):
        for row in table.rows(keep_blank):  # A list of texts, or of lists of words.
            cells = [as_text(value) for value in row.values if value is not None]
            text = " ".join(cells) if len(table.columns) == 1 else None
            words = cells if text is None else text.split()
            yield Sentence(words, None, row.where, blank=row.blank, text=text)
        return
    usual_names = column_names.WORDS + column_names.TEXT
    words_at = find_required_column(table, data.text_column, "Data.text_column", usual_names)
    has_named_tags = column_names.fold(str(data.label_column)) in map(column_names.fold, table.columns)
    wanted = data.label_column if has_named_tags or table.path != data.predict else None
    tags_at = find_optional_column(table, wanted, "Data.label_column", column_names.TAGS)
    stored = [] if tags_at is None else table.class_names.get(tags_at, [])
    tag_names = {str(index): name for index, name in enumerate(stored)}
    read_as = describe_columns(table, words=words_at, tags=tags_at)
    for row in table.rows(keep_blank):
        words = _as_texts(row.values[words_at], row.where)
        tags = None
        if tags_at is not None and row.values[tags_at] is not None:
            labels = [label_of(tag) for tag in _as_texts(row.values[tags_at], row.where)]
            tags = [tag_names.get(label, label) for label in labels if label]
            if not len(words) == len(tags) == len(labels):
                raise UserError(
                    f"{row.where} has {len(words)} words but {len(tags)} tags. Give each one tag."
                )
        cell = row.values[words_at]
        text = cell if isinstance(cell, str) and words == cell.split() else None
        yield Sentence(words, tags, row.where, 0, row.blank, read_as, stored, text)


def _as_texts(value: Any, where: str) -> list[str]:
    if isinstance(value, str) and _LIST_START.match(value) and value.endswith("]"):
        if (items := parse_flat_list(value)) is not None:
            return items
    elif not any(isinstance(item, list | dict) for item in (value if isinstance(value, list) else [value])):
        return list(map(as_text, value)) if isinstance(value, list) else as_text(value).split()
    raise UserError(
        f"{where}: {short_repr(value)} is no list of words or tags. Correct it, or name the columns."
    )


def _split_line(line: str, delimiter: str, data: Data) -> list[str]:
    if delimiter == "\t" and "\t" in line:
        return line.rstrip("\t ").split("\t")
    if delimiter in " \t":
        return [cell for cell in line.split(" ") if cell]  # A no-break space can be a word.
    if line.startswith(delimiter * 2):  # The word is the delimiter itself.
        return [delimiter, *line[2:].split(delimiter)]
    return Dialect(delimiter, BARE if data.quoting is False else LOOSE).split(line)


def _detect_layout(text: TextFile, data: Data) -> Dialect | None:
    """The delimiter and width of a file with a word a line. None when each line is a sentence."""
    if data.delimiter == "":
        return None
    lines = [line for line in text.head if not _COMMENT.match(line) and not line.startswith("-DOCSTART-")]
    for delimiter in parse_delimiter(data.delimiter) if data.delimiter else "\t ,;":
        if sum(delimiter in line.strip() for line in lines) > len(lines) / 2:
            rows = [_split_line(line, delimiter, data) for line in lines]
            width = statistics.mode(map(len, rows))
            ends = [row[-1].strip() for row in rows if len(row) == width]
            tags = list(filter(_TAG.fullmatch, ends))
            are_tags = len(tags) > len(rows) * 0.6 and (width == 2 or len(rows) > 1)
            labels = [end for end in ends if not end.endswith((".", "!", "?"))]
            repeat = width <= 4 and len(ends) > max(len(rows) * 0.9, 7) and len(set(ends)) < len(rows) / 2
            are_labels = repeat and len(labels) > len(rows) * 2 / 3
            if data.delimiter or delimiter == "\t" or are_tags or are_labels:
                return Dialect(delimiter, width=width)
    return Dialect("\t") if sum(" " in line.strip() for line in lines) < len(lines) * 0.1 else None


def _find_index(wanted: Any, default: int, header: list[str], width: int, parameter: str) -> int:
    choices = {str(index): index for index in range(width)} | {name: header.index(name) for name in header}
    if wanted is not None and width > 1 and column_names.fold(str(wanted)) not in choices:
        raise UserError(f"{parameter} is {wanted!r}. Set it to a column's index, from 0 to {width - 1}.")
    return choices.get(column_names.fold(str(wanted)), default)


def _read_columns(text: TextFile, data: Data, delimiter: str, width: int) -> Iterator[Sentence]:
    def split(line: str) -> list[str]:
        padding = " \t" + delimiter * (len(line) < width)
        return _split_line(line, delimiter, data) if line.strip(padding) else []

    lines = (
        (number, split(line))
        for number, line in enumerate(text.lines(), 1)
        if not _COMMENT.match(line) and number >= (data.header or 0)
    )
    start, first = next(((number, cells) for number, cells in lines if cells), (0, []))
    known_names = sum(column_names.is_known(cell, data) for cell in first)
    named = known_names >= 2 if data.header is None else data.header
    header = [column_names.fold(cell) for cell in first] if named else []
    is_conllu = width == 10 and first[0][:1].isdigit()
    word_at = next((at for at, name in enumerate(header) if name in column_names.ANY_WORDS), 0)
    word_at = _find_index(data.text_column, 1 if is_conllu else word_at, header, width, "Data.text_column")
    tag_at = _find_index(data.label_column, 3 if is_conllu else width - 1, header, width, "Data.label_column")
    unused = ", ".join(f"column {index}" for index in range(width) if index not in (word_at, tag_at))
    read_as = f"words: column {word_at}; tags: column {tag_at}; not used: {unused}" if unused else ""
    body = itertools.chain([] if header else [(start, first)], lines)
    for sentence in more_itertools.split_at(body, lambda line: line[1][:1] in ([], ["-DOCSTART-"])):
        for number, cells in sentence:
            if len(cells) != width or not label_of(cells[tag_at]) and tag_at != word_at:
                problem = (
                    f"has {filled(cells)} column(s), but the other lines have {width}: {short_repr(cells)}"
                )
                raise UserError(f"{text.name} line {number} {problem}. Put a word and its tags on each line.")
        if rows := [cells for _, cells in sentence if not (is_conllu and _NOT_A_WORD.fullmatch(cells[0]))]:
            tags = None if tag_at == word_at else [str(label_of(row[tag_at])) for row in rows]
            where = f"{text.name} line {sentence[0][0]}"
            yield Sentence([row[word_at] for row in rows], tags, where, read_as=read_as)
