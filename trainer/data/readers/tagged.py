"""Sentences with a tag for each word: CoNLL columns, or records that hold lists."""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config import Data
from trainer.data.readers import names
from trainer.data.readers.cells import as_text, label_of, shorten
from trainer.data.readers.columns import find_column
from trainer.data.readers.dialect import TABLE_EXTENSIONS, Dialect
from trainer.data.readers.json_stream import is_json
from trainer.data.readers.parquet import Parquet
from trainer.data.readers.sources import container, extension, source_files
from trainer.data.readers.table import Table, open_part
from trainer.data.readers.text import TextFile
from trainer.errors import UserError

_TAG = re.compile(r"O|[BIESLU]-\S+|[A-Z][A-Z$]{0,7}|\d+")
_COMMENT = re.compile(r"# ?[\w. ]+ = |# new(doc|par)")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's multi-word ranges and empty nodes.


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str] | None
    where: str


def read_tagged(path: str, data: Data) -> Iterator[Sentence]:
    found = False
    for file in source_files(path):
        for sentence in _read_file(file, data):
            found = True
            yield sentence
    if not found:
        raise UserError(f"{path} holds no sentences. Save or export it again.")


def _read_file(file: Path, data: Data) -> Iterator[Sentence]:
    if container(file) in ("text", "empty"):
        text = TextFile(file, data)
        if not is_json(text) and not _is_table(text, data):
            return _read_text(text, data)
    part = open_part(file, data)
    return _read_records(Table(str(file), [part]), data) if part else iter(())


def _is_table(text: TextFile, data: Data) -> bool:
    """A header above rows that each hold a whole sentence."""
    lines = [line for line in text.head() if line.strip()][:20]
    if not lines or extension(text.file) not in TABLE_EXTENSIONS:
        return False
    has_header = any(names.is_known(cell.strip('"'), data) for cell in re.split("[\t,;]", lines[0]))
    return has_header and any(" " in line.strip() or "[" in line for line in lines[1:])


def _column(table: Table, wanted: Any, parameter: str, tiers: tuple[frozenset[str], ...]) -> int | None:
    if wanted is not None:
        return find_column(table, wanted, parameter)
    keys = [names.key(column) for column in table.columns]
    for tier in tiers:
        found = [index for index, key in enumerate(keys) if key in tier]
        if len(found) > 1:
            options = " or ".join(table.columns[index] for index in found)
            raise UserError(f"{table.path}: set {parameter} to {options}.")
        if found:
            return found[0]
    return None


def _read_records(table: Table, data: Data) -> Iterator[Sentence]:
    if not table.has_header and isinstance(table.sample()[0].values[0] if table.sample() else "", str):
        for row in table.rows():  # A list of texts, or of lists of words.
            cells = [as_text(value) for value in row.values if value is not None]
            yield Sentence(cells[0].split() if len(table.columns) == 1 else cells, None, row.where)
        return
    words_at = _column(table, data.text_column, "Data.text_column", names.WORDS + names.TEXT)
    if words_at is None:
        raise UserError(
            f"{table.path}: no column looks like the words. "
            f"Set Data.text_column to one of: {', '.join(table.columns)}."
        )
    wanted = _label_column(data)
    if table.path == data.predict and names.fold(str(wanted)) not in map(names.fold, table.columns):
        wanted = None  # A file to predict on needs no tags.
    tags_at = _column(table, wanted, "Data.label_column", names.TAGS)
    part, tag_names = table.parts[0], {}
    if isinstance(part, Parquet) and tags_at is not None:
        tag_names = {str(i): name for i, name in enumerate(part.class_names(table.columns[tags_at]) or [])}
    for row in table.rows():
        words = [as_text(word) for word in _as_list(row.values[words_at], row.where)]
        tags = None
        if tags_at is not None and row.values[tags_at] is not None:
            tags = [_tag(tag, row.where) for tag in _as_list(row.values[tags_at], row.where)]
            tags = [tag_names.get(tag, tag) for tag in tags]
            if len(tags) != len(words):
                raise UserError(
                    f"{row.where} has {len(words)} words but {len(tags)} tags. Give each word one tag."
                )
        yield Sentence(words, tags, row.where)


def _label_column(data: Data) -> str | int | None:
    if isinstance(data.label_column, list | tuple):
        raise UserError("Data.label_column is a list, but tagging takes one column of tags. Name that one.")
    return data.label_column


def _as_list(value: Any, where: str) -> list[Any]:
    if isinstance(value, str) and re.match(r"""\[(['"]|\d+[,\] ]|\])""", value) and value.endswith("]"):
        # A list as a data frame writes it into a cell. NumPy leaves the commas out.
        items = re.findall(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d+""", value)
        try:
            return [ast.literal_eval(item) for item in items]
        except (SyntaxError, ValueError):
            raise UserError(f"{where}: {shorten(value)} is not a valid list. Correct it.") from None
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise UserError(
            f"{where}: expected a list of words or tags, but found {shorten(value)}. "
            "Give one tag for each word, or set Data.text_column and Data.label_column."
        )
    return value if isinstance(value, list) else as_text(value).split()


def _tag(value: Any, where: str) -> str:
    tag = label_of(value)
    if tag is None:
        raise UserError(f"{where}: a word has an empty tag. Give it one, such as O.")
    return tag


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " " or (delimiter == "\t" and "\t" not in line):
        return [cell for cell in line.split(" ") if cell]  # A no-break space can be a word.
    if delimiter == "\t":
        return line.rstrip("\t ").split("\t")
    if line.startswith(delimiter * 2):  # The word is the delimiter itself.
        return [delimiter, *line[2:].split(delimiter)]
    return Dialect(delimiter, "loose").split(line)


def _layout(text: TextFile, data: Data) -> tuple[str, int] | None:
    """The delimiter and width of a file with a word a line. None when each line is a sentence."""
    lines = [line for line in text.head() if line.strip() and not _COMMENT.match(line)]
    lines = [line for line in lines if not line.startswith("-DOCSTART-")]
    if not lines:
        return None
    given = [data.delimiter.replace("\\t", "\t")] if data.delimiter else []
    for delimiter in given or ("\t", " ", ",", ";"):
        if sum(delimiter in line.strip() for line in lines) <= len(lines) / 2:
            continue
        rows = [_split(line, delimiter) for line in lines]
        width, count = Counter(map(len, rows)).most_common(1)[0]
        tagged = sum(_TAG.fullmatch(row[-1].strip()) is not None for row in rows) > len(rows) * 0.6
        tagged = tagged and count >= len(rows) * 0.6 and (width == 2 or len(rows) > 1)
        repeats = count > max(len(rows) * 0.9, 7) and len({row[-1] for row in rows}) < len(rows) / 2
        if given or delimiter == "\t" or tagged or (repeats and width <= 4 and _has_no_full_stops(rows)):
            return delimiter, width
    return ("\t", 1) if sum(" " in line.strip() for line in lines) < len(lines) * 0.1 else None


def _has_no_full_stops(rows: list[list[str]]) -> bool:
    return sum(row[-1].endswith((".", "!", "?")) for row in rows) < len(rows) / 3


def _index(wanted: str | int | None, default: int, header: list[str], width: int, parameter: str) -> int:
    if wanted is None:
        return default
    if isinstance(wanted, str) and names.fold(wanted) in header:
        return header.index(names.fold(wanted))
    if not str(wanted).isdecimal() or int(wanted) >= width:
        raise UserError(
            f"{parameter} is {wanted!r}, but this file's columns are numbered from 0 to {width - 1}. "
            "Set it to one of those."
        )
    return int(wanted)


def _read_text(text: TextFile, data: Data) -> Iterator[Sentence]:
    layout = _layout(text, data)
    if layout is not None:
        return _read_columns(text, data, *layout)
    numbered = enumerate(text.lines(), 1)
    return (Sentence(line.split(), None, f"{text.name} line {n}") for n, line in numbered if line.strip())


def _read_columns(text: TextFile, data: Data, delimiter: str, width: int) -> Iterator[Sentence]:
    lines = (
        (number, _split(line, delimiter) if line.strip(" \t" + delimiter * (len(line) < width)) else [])
        for number, line in enumerate(text.lines(), 1)
        if not (line.startswith("# ") and "\t" not in line and _COMMENT.match(line))
    )
    start, first = next(((number, cells) for number, cells in lines if cells), (0, []))
    named = width > 1 and sum(names.is_known(cell, data) for cell in first) >= 2
    header = [names.fold(cell) for cell in first] if (named if data.header is None else data.header) else []
    is_conllu = width == 10 and first[0][:1].isdigit()
    word_default = next((i for i, name in enumerate(header) if name in names.WORDS[0] | names.WORDS[1]), 0)
    word_at, tag_at = 0, 0
    if width > 1:
        word_at = _index(
            data.text_column, 1 if is_conllu else word_default, header, width, "Data.text_column"
        )
        tag_at = _index(
            _label_column(data), 3 if is_conllu else width - 1, header, width, "Data.label_column"
        )
    words: list[str] = []
    tags: list[str] = []
    where = ""
    for number, cells in itertools.chain([] if header else [(start, first)], lines, [(0, [])]):
        if not cells or cells[0] == "-DOCSTART-":
            if words:
                yield Sentence(words, tags if tag_at != word_at else None, where)
            words, tags = [], []
        elif len(cells) != width:
            raise UserError(
                f"{text.name} line {number} has {len(cells)} column(s), but the other lines have {width}: "
                f"{shorten(cells)}. Put a word and its tags on a line, and an empty line after a sentence."
            )
        elif not (is_conllu and _NOT_A_WORD.fullmatch(cells[0])):
            if not words:
                where = f"{text.name} line {number}"
            words.append(cells[word_at])
            if tag_at != word_at:
                tags.append(label_of(cells[tag_at]) or _tag(None, f"{text.name} line {number}"))
