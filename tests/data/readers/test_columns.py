"""Choosing columns, and reading their cells."""

import pytest

from tests.support.reading import choose_columns
from trainer.config import Data
from trainer.data.formats.columns import Columns
from trainer.data.readers import Row, label_of, number_of, open_table, text_of
from trainer.errors import UserError

VALUES = {
    "T": ["the first of the texts", "a second text follows", "then comes a third", "and the last one"],
    "L": ["a", "b", "a", "b"],
    "N": ["0", "1", "1", "0"],
    "E": ["", "", "", ""],
    "I": ["11", "12", "13", "14"],
}


@pytest.fixture
def choose(save):
    def chosen(header, kinds, label="required", target="none", pair=False, **settings):
        rows = [",".join(VALUES[kind][index] for kind in kinds) for index in range(4)]
        data = Data(**settings)
        table = open_table(save("\n".join([header, *rows])), data)
        return choose_columns(table, data, label=label, target=target, pair=pair)

    return chosen


@pytest.mark.parametrize(
    ("header", "kinds", "options", "expected"),
    [
        ("id,title,text,label", "ITTL", {}, Columns(2, labels=(3,))),
        ("Unnamed: 0,userId,Satz,Klasse", "INTL", {}, Columns(2, labels=(3,))),
        ("", "ILT", {}, Columns(2, labels=(1,))),
        ("idx,sentence1,sentence2,label", "ITTN", {"pair": True}, Columns(1, 2, (3,))),
        ("hypothesis,premise,label", "TTN", {"pair": True}, Columns(1, 0, (2,))),
        ("", "TTN", {"pair": True}, Columns(0, 1, (2,))),
        ("text,target", "TN", {}, Columns(0, labels=(1,))),
        ("text,toxic,rude", "TNN", {"label_column": ["Toxic", 2]}, Columns(0, labels=(1, 2))),
        ("a,b,c", "TTN", {"text_column": " B ", "pair_column": 0}, Columns(1, 0, (2,))),
        ("id,text", "IT", {"label": "optional"}, Columns(1)),
        ("id,text", "IT", {"label": "optional", "label_column": "kind"}, Columns(1)),
        ("", "T", {"label": "optional", "text_column": "review", "label_column": 0}, Columns(0)),
        ("target,source", "TT", {"label": "none", "target": "required"}, Columns(1, target=0)),
        ("summary", "T", {"label": "none", "target": "optional"}, Columns(0)),
        ("prompt,completion", "TT", {"label": "none", "target": "optional"}, Columns(0, target=1)),
        ("text,target", "TN", {"label": "none", "target": "optional"}, Columns(0)),
        ("text,source", "TL", {"label": "none", "target": "optional"}, Columns(0)),
        ("", "TT", {"label": "none", "target": "required"}, Columns(0, target=1)),
    ],
)
def test_choices(choose, header, kinds, options, expected):
    assert choose(header, kinds, **options) == expected


@pytest.mark.parametrize(
    ("header", "kinds", "options", "message"),
    [
        ("text,toxic,rude", "TNN", {}, '"toxic" or "rude".*Data.label_column'),
        ("sentence1,sentence2,label", "TTN", {}, "Data.text_column"),
        ("id,text", "IT", {}, 'Data.label_column.*"id"'),
        ("id,label", "IL", {}, "Data.text_column"),
        ("label", "L", {}, "Data.text_column"),
        ("label,score", "LN", {}, "Data.text_column"),
        ("text,label", "EL", {}, "empty in every row"),
        ("title,text", "TT", {}, "Data.label_column"),
        ("text,label", "TL", {"label_column": "lable"}, "Did you mean label"),
        ("text,label", "TL", {"text_column": 2}, "from 0 to 1"),
        ("text,label", "TL", {"text_column": 0, "label_column": "text"}, "both name"),
        ("text,text,label", "TTL", {"text_column": "text"}, "Use an index"),
        ("", "TN", {"text_column": "text"}, "no header"),
        ("instruction,input,output", "TTT", {"label": "none", "target": "required"}, "Data.text_column"),
    ],
)
def test_refusals(choose, header, kinds, options, message):
    with pytest.raises(UserError, match=message):
        choose(header, kinds, **options)


def test_labels():
    assert {label_of(value) for value in (4, 4.0, "4.0", "4,0", " 4\xa0", "4.000000e+00")} == {"4"}
    assert {label_of(value) for value in (True, "TRUE", "True ")} == {"true"}
    assert {label_of(value) for value in ("é", "e\u0301")} == {"é"}
    assert {label_of(value) for value in (None, "", " ", float("nan"))} == {None}
    for kept in ("007", "NA", "None", "1.10", "1,000", "2e3"):
        assert label_of(kept) == kept


def test_texts():
    row = Row([12, 4.0, 2.5, None, ["a"]], "a.json line 3")
    assert [text_of(row, index) for index in range(4)] == ["12", "4", "2.5", ""]
    with pytest.raises(UserError, match="a.json line 3"):
        text_of(row, 4)


@pytest.mark.parametrize("typed", [-1234.5, "-1234,5", " -1.234,5", "-1,234.5", "−1\xa0234,5", "-1.2345E+03"])
def test_numbers(typed):
    assert number_of(Row([typed], ""), 0) == -1234.5


@pytest.mark.parametrize(
    "typed", ["", None, "nan", float("inf"), "1e999", 10**400, "1_0", "high", "1,234", [1]]
)
def test_what_is_no_number(typed):
    with pytest.raises(UserError, match="a.csv line 2"):
        number_of(Row([typed], "a.csv line 2"), 0)
