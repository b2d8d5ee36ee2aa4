"""Public data sets, read to their published counts."""

from collections import Counter
from pathlib import Path

import pytest

from tests.support.reading import choose_columns, examples
from trainer.config import Data
from trainer.data import readers
from trainer.errors import UserError

FOLDER = Path(__file__).resolve().parents[3].parent / "shared/data"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/data is absent")


def path(name):
    return str(FOLDER / name)


def settings(name):
    return {"encoding": "latin-1"} if "phrasebank" in name else {}


@pytest.mark.parametrize(
    ("name", "count", "chosen"),
    [
        ("sst2/train.tsv", 67349, ["sentence", "label"]),
        ("sst2/dev.tsv", 872, ["sentence", "label"]),
        ("banking77/train.csv", 10003, ["text", "category"]),
        ("banking77/test.csv", 3080, ["text", "category"]),
        ("banking77/*.csv", 13083, ["text", "category"]),
        ("mrpc/train.tsv", 3668, ["#1 String", "#2 String", "Quality"]),
        ("mrpc/dev.tsv", 408, ["#1 String", "#2 String", "Quality"]),
        ("stsb/dev.tsv", 1500, ["sentence1", "sentence2", "score"]),
        ("as_saved/imdb_unbalanced_quotes.txt", 1000, ["0", "1"]),
        ("as_saved/phrasebank_semicolon_noheader.csv", 1212, ["1", "0"]),
        ("as_saved/language_newlines_in_cells.csv", 1293, ["Text", "Language"]),
        ("as_saved/nlupp_banking_array.json", 104, ["text", "intents"]),
    ],
)
def test_labelled_tables(name, count, chosen):
    table = readers.open_table(path(name), Data(**settings(name)))
    columns = choose_columns(table, Data(), label="required", pair=True)
    indices = [index for index in (columns.text, columns.pair, *columns.labels) if index is not None]
    assert [table.columns[index] for index in indices] == chosen
    assert sum(1 for _ in table.rows()) == count
    assert not table.skipped
    assert readers.holds_records(path(name), Data(**settings(name)))


def test_the_file_that_is_not_utf8_needs_its_setting():
    with pytest.raises(UserError, match=r"line \d+ is not utf-8.*Data.encoding"):
        examples(path("as_saved/phrasebank_semicolon_noheader.csv"))


@pytest.mark.parametrize(
    ("folder", "train", "evaluation"),
    [
        ("banking77", "train.csv", "test.csv"),
        ("mrpc", "train.tsv", "dev.tsv"),
        ("wnut17", "wnut17train.conll", "emerging.dev.conll"),
    ],
)
def test_folders_give_their_splits(folder, train, evaluation):
    for role, name in (("train", train), ("eval", evaluation)):
        assert readers.source_files(readers.split_folder(path(folder), role)) == [FOLDER / folder / name]


def test_class_counts():
    def classes(name):
        return Counter(label for _, label in examples(path("as_saved/" + name), **settings(name)))

    assert classes("imdb_unbalanced_quotes.txt") == {"0": 500, "1": 500}
    assert classes("phrasebank_semicolon_noheader.csv") == {"neutral": 722, "positive": 340, "negative": 150}
    languages = classes("language_newlines_in_cells.csv")
    assert (len(languages), languages["English"]) == (17, 174)


def test_lists_of_labels():
    table = readers.open_table(path("as_saved/nlupp_banking_array.json"), Data())
    intents = [row.values[table.columns.index("intents")] for row in table.rows()]
    assert intents.count(None) == 8
    assert len({label for labels in intents if labels for label in labels}) == 47


def test_prompts():
    table = readers.open_table(path("dolly/dolly_1000.jsonl"), Data())
    columns = choose_columns(table, Data(), label="none", target="required")
    assert columns.record(table) == {"text": ["prompt"], "target": ["output"]}
    assert sum(1 for _ in table.rows()) == 1000


@pytest.mark.parametrize(("name", "count"), [("wnut17train.conll", 3394), ("emerging.dev.conll", 1009)])
def test_tagged(name, count):
    sentences = list(readers.read_tagged(path("wnut17/" + name), Data()))
    assert len(sentences) == count
    assert all(len(sentence.words) == len(sentence.tags) for sentence in sentences)
    assert any("B-creative-work" in sentence.tags for sentence in sentences)


@pytest.mark.parametrize(("name", "count"), [("dev-v1.1.half-b.json", 5609), ("xquad.en.json", 1190)])
def test_questions(name, count):
    questions = list(readers.read_questions(path("squad/" + name), Data()))
    assert len(questions) == count
    assert all(q.context.startswith(text, start) for q in questions for text, start in q.answers)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("wikitext2/wiki.valid.raw", 3760),
        ("asset/asset.valid.orig", 2000),
        ("asset/asset.valid.simp.0", 2000),
        ("asset/asset.test.orig", 359),
        ("asset/asset.test.simp.0", 359),
    ],
)
def test_prose(name, count):
    lines = [line for line, _ in readers.read_lines(path(name), Data())]
    assert len(lines) == count
    assert not readers.holds_records(path(name), Data())
    table = readers.open_table(path(name), Data())
    assert [row.values[0] for row in table.rows()] == [line for line in lines if line.strip()]
