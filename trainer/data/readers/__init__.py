"""Readers for each file format. docs/data.md describes the formats, forms and limits."""

# ruff: noqa: F401

from trainer.data.files.sources import check_not_trained_on, list_sources, source_files, split_folder
from trainer.data.readers.cells import Row, label_of, number_of, text_of
from trainer.data.readers.conll import Sentence, read_tagged
from trainer.data.readers.squad import Question, read_questions
from trainer.data.readers.table import Table, holds_records, open_table
from trainer.data.readers.text import read_lines
