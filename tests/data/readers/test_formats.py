"""JSON, Parquet, workbooks, folders and shards."""

import gzip
import json
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.reading import cells, examples
from trainer.config import Data
from trainer.data import limits
from trainer.data.readers import holds_records, open_table, source_files
from trainer.errors import UserError

RECORDS = [{"text": "café\u2028au lait", "label": 1}, {"text": "007", "label": 0.0}]
EXPECTED = [("café\u2028au lait", "1"), ("007", "0")]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
BY_COLUMN = {key: [record[key] for record in RECORDS] for key in RECORDS[0]}
JSON_FORMS = {
    "lines": LINES,
    "blank lines and CRLF": LINES.replace("\n", "\r\n\r\n"),
    "trailing commas": LINES.replace("\n", ",\n"),
    "UTF-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode("utf-8-sig")),
    "keys in other case": LINES.replace("text", "Text", 1),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped": json.dumps({"version": 1, "data": RECORDS}),
    "wrapped under any name": json.dumps({"reviews": RECORDS}),
    "by id": json.dumps({"a": RECORDS[0], "b": RECORDS[1]}),
    "lists by column": json.dumps(BY_COLUMN),
    "data frame by column": json.dumps({key: dict(enumerate(column)) for key, column in BY_COLUMN.items()}),
    "data frame split": json.dumps({"columns": list(BY_COLUMN), "data": [list(r.values()) for r in RECORDS]}),
}


@pytest.mark.parametrize("form", JSON_FORMS)
@pytest.mark.parametrize("name", ["data.json", "data.txt"])
def test_json_forms(save, form, name):
    path = save(JSON_FORMS[form], name)
    assert examples(path) == EXPECTED
    assert holds_records(path, Data())


def test_json_keeps_values_and_finds_late_keys(save):
    records = [{"text": "a" * 100}] * 5000 + [{"text": "b", "tags": ["x", {"y": 1.5}]}]
    for content in (json.dumps(records), "\n".join(map(json.dumps, records))):
        rows = cells(save(content, "a.json"))
        assert (len(rows), rows[0], rows[-1]) == (5001, ["a" * 100, None], ["b", ["x", {"y": 1.5}]])


def test_json_oddities(save):
    assert cells(save('["a, b", "c"]', "a.json")) == [["a, b"], ["c"]]
    assert cells(save('{"text": "cut \\ud83d, whole \\ud83d\\ude00"}', "a.json")) == [
        ["cut \ufffd, whole 😀"]
    ]
    assert len(cells(save('{"data": [1, 2], "y": 0}\n{"data": [3], "y": 1}\n', "a.json"))) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"text": "cut', "line 3 is not valid JSON"),
        ("{'text': 'a'}\n{'text': 'b'}\n", "line 1 is not valid JSON"),
        ('[\n{"text": "a"},\n{"text": "b"}\n', "line 4.*cut off"),
        (LINES + '"loose"\n', "line 3: expected an object"),
        (LINES + '{"text": ' + "[" * 150 + "]" * 150 + "}", "line 3.*100 levels"),
        ("[" * 100_000, "100 levels"),
        (json.dumps({"train": RECORDS, "test": RECORDS}), "several lists"),
        ("[]", "no rows"),
    ],
    ids=range(8),
)
def test_json_refusals(save, content, message):
    with pytest.raises(UserError, match=message):
        cells(save(content, "a.json"))


def test_the_size_limit_is_for_a_record_not_a_file(save, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_CHARACTERS", 300_000)
    assert len(cells(save(json.dumps({"data": [{"text": "a" * 1000}] * 1000}), "a.json"))) == 1000
    with pytest.raises(UserError, match="limit of 300,000"):
        cells(save(json.dumps([{"text": "a" * 1_000_000}]), "a.json"))


def test_parquet(tmp_path, save):
    path = tmp_path / "data.bin"
    pyarrow.parquet.write_table(pyarrow.table({**BY_COLUMN, "__index_level_0__": [7, 3]}), path)
    assert examples(str(path)) == EXPECTED
    with pytest.raises(UserError, match="cut-off Parquet"):
        cells(save(path.read_bytes()[:-20]))


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.xlsx")
    return str(folder / "book.xlsx")


def test_workbook(tmp_path):
    rows = [
        ["LabelScan"],
        [],
        [None, "Text ", "Label"],
        [None, "007", 4.0],
        [],
        [None, 12, " 1"],
        [None, "no label"],
    ]
    path = workbook(tmp_path, Notes=[["Collected in May"]], Answers=rows)
    assert examples(path) == [("007", "4"), ("12", "1"), ("no label", None)]
    assert open_table(path, Data()).sample[0].where == "book.xlsx row 4"


def test_several_sheets(tmp_path):
    path = workbook(tmp_path, Train=[["text", "label"], ["a", 1]], Test=[["text", "label"], ["b", 0]])
    with pytest.raises(UserError, match="Train, Test.*Data.sheet"):
        cells(path)
    with pytest.raises(UserError, match="Did you mean Train"):
        cells(path, sheet="Trian")
    assert cells(path, sheet="test") == [["b", 0]]


def test_a_zip_archive_is_no_workbook(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "text\n")
    with pytest.raises(UserError, match="Unpack"):
        cells(str(tmp_path / "a.zip"))


def test_a_folder_for_each_class(save, tmp_path):
    save("Très bon,\r\nvraiment\r\n", "pos/1.txt", "utf-16")
    for name, content in {"neg/1.txt": "Bad", "neg/2.txt": "", "neg/.DS_Store": "\0", "README": "Hi"}.items():
        save(content, name)
    table = open_table(str(tmp_path), Data())
    assert [row.values for row in table.rows()] == [["Bad", "neg"], ["Très bon,\nvraiment", "pos"]]
    assert table.skipped == {"empty files": 1, "files outside the class folders": 1}


def test_shards_are_matched_by_name(save, tmp_path):
    save("Label;Text\ny;second\n", "part-1.csv")
    save("text,label\nfirst,x\n", "part-0.csv")
    save(gzip.compress(b'{"label": "z", "text": "third"}'), "part-2.jsonl.gz")
    save("", "part-3.csv")
    for path in (tmp_path / "part-*", tmp_path):
        assert examples(str(path)) == [("first", "x"), ("second", "y"), ("third", "z")]
    save("body,label\nfourth,x\n", "part-4.csv")
    with pytest.raises(UserError, match="part-4.csv has the columns"):
        cells(str(tmp_path))


def test_paths(save, tmp_path):
    path = save("text\na\n", "my [old] files/train.csv")
    assert [str(file) for file in source_files(path)] == [path]
    (tmp_path / "none").mkdir()
    for wrong, message in [("*.csv", "No file matches"), ("none", "no files"), ("nome", "Did you mean none")]:
        with pytest.raises(UserError, match=message):
            source_files(str(tmp_path / wrong))


def test_reading_needs_no_tensorflow():
    check = "import sys, trainer.data.readers; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
