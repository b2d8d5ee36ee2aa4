"""The forms that CSV, TSV and plain text come in."""

import gzip

import pytest

from tests.support.reading import cells, examples
from trainer.config import Data
from trainer.data import limits
from trainer.data.readers import holds_records, number_of, open_table, read_lines
from trainer.errors import UserError

CLEAN = 'text,label\n"Good café, good tea",4\nIt was cold,1\nWe will be back,4\nNever again now,1\n'
EXPECTED = [
    ("Good café, good tea", "4"),
    ("It was cold", "1"),
    ("We will be back", "4"),
    ("Never again now", "1"),
]
BODY = CLEAN.partition("\n")[2]


def joined(pattern, header=""):
    return header + "".join(pattern.format(text, label, n) + "\n" for n, (text, label) in enumerate(EXPECTED))


FORMS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "semicolons and decimal commas": joined("{};{},0", "text;label\n"),
    "the same without a header": joined("{};{},0"),
    "tabs": joined("{}\t{}", "text\tlabel\n"),
    "pipes": joined("{}|{}", "text|label\n"),
    "all quoted": joined('"{}","{}"', '"text","label"\n'),
    "spaces after commas": joined('{1}, "{0}"', "label, text\n"),
    "spaces after commas, text first": "text, label\n" + joined('"{}", {}'),
    "no header": BODY,
    "unfamiliar header": "Bewertung,Sterne\n" + BODY,
    "survey header": "What did you think of the place?,How many stars?\n" + BODY,
    "data frame's default header": joined('{2},"{0}",{1}', ",0,1\n"),
    "title": "Reviews\n\n" + CLEAN,
    "padded title": "Our reviews of 2024,\n,\n" + CLEAN,
    "title with a comma": "Exported on Monday, by Ann\n" + CLEAN,
    "title above an unfamiliar header": "Umfrage 2024\n\nBewertung,Sterne\n" + BODY,
    "separator hint": "sep=;\n" + joined("{};{}", "text;label\n"),
    "empty rows": CLEAN.replace("\n", "\n\n,\n  \n"),
    "trailing empty columns": CLEAN.replace("\n", ",,\n"),
    "trailing empty columns, no header": BODY.replace("\n", ",,\n"),
    "dropped empty cells": "text,label,notes\n" + BODY,
    "index column": joined('{2},"{0}",{1}', ",text,label\n"),
    "index column, no header": joined('{2},"{0}",{1}'),
    "R's row names": joined('"{2}","{0}",{1}', '"text","label"\n'),
    "other case and spaces": " TEXT , Label \n" + BODY,
    "labels as floats": joined('"{}",{}.0', "text,label\n"),
    "labels with spaces": joined('"{}", {} ', "text,label\n"),
    "totals row": CLEAN + "Total,10\n",
    "joined files": CLEAN.replace("We will", "\ufefftext,label\nWe will"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["data.csv", "data.txt"])
def test_forms_give_the_clean_result(save, form, name):
    assert examples(save(FORMS[form], name)) == EXPECTED


def test_texts_stay_as_typed(save):
    texts = ["NA", "null", "007", "1e5", " padded ", "a\x85b\u2028c", "C:\\new", "#tag", "Total"]
    path = save("text,label\n" + "".join(f"{text},x\n" for text in texts))
    assert [text for text, _ in examples(path)] == texts


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ('"She said ""no"", twice",0', 'She said "no", twice'),
        ('"She said \\"no\\", twice",0', 'She said "no", twice'),
        ('"She said "no" again, twice",0', 'She said "no" again, twice'),
        ('a 5" screen,0', 'a 5" screen'),
        ('"never closed,0', '"never closed'),
        ('"Wow" she said,0', '"Wow" she said'),
        ('"two\r\n\r\nparagraphs",0', "two\n\nparagraphs"),
    ],
)
def test_quotes(save, line, text):
    assert examples(save(f"text,label\nfine,1\n{line}\nlast,1\n")) == [
        ("fine", "1"),
        (text, "0"),
        ("last", "1"),
    ]


def test_rows_know_their_line_and_skips_are_counted(save):
    table = open_table(save('Title\ntext,label\n"a\nb",x\n\nc,y\n'), Data())
    for _ in range(2):
        assert [row.where for row in table.rows()] == ["data.csv line 3", "data.csv line 6"]
        assert table.skipped == {"title lines": 1, "empty rows": 1}


def test_late_evidence_counts(save):
    start = "text\tlabel\n" + "some plain words\t1\n" * 30_000
    rows = examples(save(start + '"café open\t0\nnext one\t1\n'))
    assert rows[-2:] == [('"café open', "0"), ("next one", "1")]
    assert examples(save(start + '"two\nlines"\t0\n'))[-1] == ("two\nlines", "0")
    with pytest.raises(UserError, match="line 30002 has 3 cell"):
        examples(save(start + "one\ttoo many\t0\n"))


@pytest.mark.parametrize("mark", ",\t")
def test_two_stray_quotes_never_merge_rows(save, mark):
    path = save('text,label\nfine,1\n"opens here,0\nbetween,1\ncloses here",0\n'.replace(",", mark))
    with pytest.raises(UserError, match="line 3.*Data.quoting"):
        cells(path)
    assert (len(cells(path, quoting=False)), len(cells(path, quoting=True))) == (4, 2)


def test_stray_quotes_merge_no_rows_without_labels_either(save):
    with pytest.raises(UserError, match="line 2.*Data.quoting"):
        cells(save('source\ttarget\n"Good day\tBon jour\nsee you"\tau revoir\n'))


@pytest.mark.parametrize("name", ["texts.txt", "texts.csv"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Good morning, Ann", "Yes, that is right"],
        ["It cost 1,000 dollars", "We sold 2,500 units"],
        ["One, two, three", "No comma here", "Wait; then go, slowly"],
        ["Hi, where is my card?", "Hi, I lost it", "Hello, is it late?", "Hi, help", "What now?"],
        ["Send a message, comment, review, or anything else to us.", "We read them all.", "Truly."],
        ["[Music] plays softly", "{name} is a placeholder"],
    ],
)
def test_a_line_with_commas_is_one_text(save, name, lines):
    assert cells(save("\n".join(lines), name)) == [[line] for line in lines]


def test_one_column(save):
    assert cells(save('text\n"a, b"\nc, d\n"e\nf"\n')) == [["a, b"], ["c, d"], ["e\nf"]]
    assert cells(save('"Stop," he said.\n"Why?"\n', "a.txt")) == [['"Stop," he said.'], ['"Why?"']]
    assert not holds_records(save("\tIndented prose, here.\n\tAnd more of it.\n", "a.txt"), Data())


def test_a_label_that_is_also_a_column_name_makes_no_header(save):
    assert len(examples(save("Why?,question\nIt is late,statement\nWho is it,question\n"))) == 3


def test_decimal_commas(save):
    table = open_table(save("text;score\na;4,750\nb;0,5\n"), Data())
    assert [number_of(row, 1) for row in table.rows()] == [4.75, 0.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\ngood, but slow,1\nbad,0\n", "line 2 has 3 cell.*quotes"),
        ("label,text\n1,a first half\nand the second\n0,other words\n", "line 3 has 1 cell"),
        ('text,label\n"a, b",1\n"cut, off here, mid', "line 3.*never closed"),
        ("a b,x;p\nc d,y;q\ne f,x;p\n", "Data.delimiter"),
        ("my notes,some kind\nthis is a much longer text,a\nand this one is long as well,b\n", "Data.header"),
        pytest.param(gzip.compress(CLEAN.encode())[:-12], "cut-off gzip", id="cut gzip"),
        (b"\xd0\xcf\x11\xe0 old workbook", "xlsx"),
        (bytes(range(256)), "not utf-8 text"),
        pytest.param("a," * 30_000, "20,000 columns", id="too wide"),
        ("", "is empty"),
        (" \n\n", "no rows"),
        ("text,label\n", "no rows"),
    ],
)
def test_refusals_name_the_cause(save, content, message):
    with pytest.raises(UserError, match=message):
        cells(save(content))


def test_settings_override_detection(save):
    assert cells(save("text\nПривет\n", encoding="cp1251"), encoding="cp1251") == [["Привет"]]
    assert cells(save("text,label\na,b\n"), header=False) == [["text", "label"], ["a", "b"]]
    assert cells(save("a~1\nb~2\n"), delimiter="~", header=True) == [["b", "2"]]
    assert cells(save("Well,no\nOh,no\n"), delimiter="") == [["Well,no"], ["Oh,no"]]
    for wrong in ({"encoding": "klingon"}, {"delimiter": "::"}, {"encoding": "ascii"}):
        with pytest.raises(UserError, match=f"Data.{next(iter(wrong))}"):
            cells(save(CLEAN), **wrong)


def test_record_limit(save, monkeypatch):
    path = save("text,label\n" + "long " * 200_000 + ",1\n")
    assert len(cells(path)[0][0]) == 1_000_000
    monkeypatch.setattr(limits, "RECORD_CHARACTERS", 500_000)
    with pytest.raises(UserError, match="line 2.*limit of 500,000"):
        cells(path)


def test_read_lines(save):
    path = save(gzip.compress("a\x85b\r\n\rc\x0cd\n e".encode("utf-16")), "a.gz")
    assert list(read_lines(path, Data())) == [
        (line, f"a.gz line {number}") for number, line in enumerate(["a\x85b", "", "c\x0cd", " e"], 1)
    ]
