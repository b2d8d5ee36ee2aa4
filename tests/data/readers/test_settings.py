"""A setting switches its guess off, no guess drops an example, and predictions keep every row."""

import pytest

from tests.data.readers.test_formats import workbook
from tests.support.reading import cells
from trainer.config import Data
from trainer.data.readers import holds_records, open_table, read_tagged
from trainer.errors import UserError

WORDS = [["Haus", "house"], ["Baum", "tree"], ["Katze", "cat"], ["Text", "text"], ["Hund", "dog"]]


def csv_of(rows):
    return "".join(",".join(row) + "\n" for row in rows)


def predicted(path, **settings):
    return [row.values[0] for row in open_table(path, Data(**settings)).rows(keep_blank=True)]


@pytest.mark.parametrize("rows", [WORDS, WORDS[3:], [["Haus", "house"], [], *WORDS[3:]]])
def test_a_later_row_that_looks_like_a_header_drops_none_above_it(save, tmp_path, rows):
    table = [["de", "en"], *rows]
    for path in (save(csv_of(table)), workbook(tmp_path, Words=table)):
        with pytest.raises(UserError, match="Data.header=True"):
            cells(path)
        for setting in ({"header": True}, {"header": 1}, {"text_column": "de"}):
            assert cells(path, **setting) == list(filter(None, rows))
        assert cells(path, header=False) == list(filter(None, table))


def test_a_header_below_a_title(save):
    assert cells(save("Words\n\nde,en\n" + csv_of(WORDS)), header=True) == WORDS
    path = save("Words,May\nde,en\n" + csv_of(WORDS))
    assert cells(path, header=2) == WORDS
    with pytest.raises(UserError, match="Data.header is 20"):
        cells(path, header=20)


def test_plain_text_has_a_header_only_by_a_setting(save):
    path = save("text\nsome words\n", "a.txt")
    assert predicted(path) == ["text", "some words"]
    assert not holds_records(path, Data())
    for setting in ({"header": True}, {"text_column": "text"}):
        assert predicted(path, **setting) == ["some words"]
        assert holds_records(path, Data(**setting))


def test_a_given_delimiter_is_the_only_one(save):
    lines = ['{"a": 1}', '{"a": 2}']
    assert predicted(save("\n".join(lines), "a.txt"), delimiter="") == lines
    assert not holds_records(save("a\tx\nb\ty\n", "a.txt"), Data(delimiter=";"))
    assert [each.words for each in read_tagged(save("Ann O\nBob O\n", "a.txt"), Data(delimiter=""))] == [
        ["Ann", "O"],
        ["Bob", "O"],
    ]


def test_quotes_are_text_in_a_tagged_file_too_if_the_setting_says_so(save):
    path = save('"Hi",O\nAnn,B-PER\n', "a.conll")
    assert next(read_tagged(path, Data(quoting=False))).words == ['"Hi"', "Ann"]


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("text\nfirst\ntext\nlast\n", ["first", "text", "last"]),
        ("text,id\nfirst,1\ntext,id\nTotal,7\n", ["first", "text", "Total"]),
        ("text,id\nTotal,1\n\nlast,2\nSum,\n", ["Total", None, "last", "Sum"]),
    ],
)
def test_predictions_keep_rows_that_look_like_a_header_or_a_total(save, content, wanted):
    assert predicted(save(content)) == wanted


def test_predictions_keep_every_text_of_class_folders(save, tmp_path):
    for name, content in {
        "README.txt": "About",
        "a.txt": "new",
        "neg/1.txt": "",
        "pos/1.txt": "fine",
    }.items():
        save(content, name)
    assert predicted(str(tmp_path)) == ["new", None, "fine"]
