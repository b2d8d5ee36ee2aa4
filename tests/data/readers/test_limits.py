"""Input past a limit is refused, and a long cell is read, by a process that has little memory."""

import csv
import gzip
import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.reading import cells
from trainer.data import limits
from trainer.data.readers import in_memory
from trainer.errors import UserError

MEBIBYTE = 2**20
READ = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]), int(sys.argv[1])))
from trainer.config import Data
from trainer.data.readers import open_table
from trainer.errors import UserError
for path in sys.argv[2:]:
    try:
        print(max(len(row.values[0]) for row in open_table(path, Data()).rows()))
    except UserError as error:
        print(error)
"""
ENDLESS = [
    ("csv", b"", b","),
    ("csv", b"text,label\nfine,1\n", b","),
    ("csv", b"text,label\nfine,1\n", b"\n"),
    ("csv", b"text,label\nfine,1\n", b",\n"),
    ("csv", b'text,label\n"never closed', b"word\n"),
    ("jsonl", b'{"text": "fine"}\n', b"\n"),
    ("json", b'[{"text": "fine"},', b" "),
    ("json", b'[{"text": "', b"a"),
]


def read_within(paths, gigabytes):
    command = [sys.executable, "-c", READ, str(gigabytes * 10**9), *paths]
    # A preloaded allocator may reserve more than the limit before anything is read.
    environment = os.environ | {"LD_PRELOAD": ""}
    lines = subprocess.check_output(command, text=True, env=environment).splitlines()
    assert len(lines) == len(paths)
    return lines


def workbook_with(member_name, marker, blocks):
    """A small workbook, with more content before a marker in one of its parts."""
    book = openpyxl.Workbook()
    book.active.append(["text", "label"])
    book.active.append(["THE CELL", 1])
    book.save(small := io.BytesIO())
    with (
        zipfile.ZipFile(small) as source,
        zipfile.ZipFile(large := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out,
    ):
        for name in source.namelist():
            before, found, after = source.read(name).partition(marker)
            with out.open(name, "w") as member:
                member.writelines([before, *(blocks if found and member_name in name else []), found, after])
    return large.getvalue()


def parquet_of(column, **options):
    pq.write_table(pa.table({"text": column}), stream := io.BytesIO(), compression="zstd", **options)
    return stream.getvalue()


@pytest.mark.slow
def test_small_files_that_expand_hugely_are_refused(save):
    files = {
        f"{number}.{kind}.gz": gzip.compress(start) + gzip.compress(filler * (MEBIBYTE // len(filler))) * 4096
        for number, (kind, start, filler) in enumerate([*ENDLESS, ("csv", b"text,label\n", b"fine,1\n")])
    }
    files |= {
        "cell.xlsx": workbook_with("xl/", b"THE CELL", [b"a" * MEBIBYTE] * 256),
        "row.xlsx": workbook_with("sheet1", b"</row>", [b"<c/>" * MEBIBYTE] * 7),
        "styles.xlsx": workbook_with("styles", b"</fonts>", [b"<font/>" * MEBIBYTE] * 4),
        "cell.parquet": parquet_of(["a" * 64 * MEBIBYTE]),
        "rows.parquet": parquet_of(pa.nulls(50_000_000, pa.int8())),
    }
    lines = read_within([save(content, name) for name, content in files.items()], 2)
    assert [name for name, line in zip(files, lines, strict=True) if "past the limit" not in line] == []


@pytest.mark.slow
def test_a_long_text_that_parquet_stores_once_for_many_rows_is_read(save):
    text = np.random.default_rng(0).bytes(MEBIBYTE // 2).hex()
    column = pa.DictionaryArray.from_arrays(np.zeros(1500, np.int32), [text])
    assert read_within([save(parquet_of(column, store_schema=False), "a.parquet")], 2) == [str(MEBIBYTE)]


@pytest.mark.parametrize(("kind", "start", "filler"), ENDLESS)
def test_a_record_or_gap_that_goes_on_and_on_is_refused(save, monkeypatch, kind, start, filler):
    monkeypatch.setattr(limits, "RECORD_CHARACTERS", 100_000)
    monkeypatch.setattr(limits, "BLANK_LINES", 10_000)
    before = csv.field_size_limit(100_000)
    try:
        with pytest.raises(UserError, match="past the limit"):
            cells(save(start + filler * (400_000 // len(filler)), f"data.{kind}"))
    finally:
        csv.field_size_limit(before)


@pytest.mark.slow
def test_a_cell_of_20_megabytes_is_read_in_under_a_gigabyte(save):
    texts = [piece * (20_000_000 // len(piece)) for piece in ("word ", "a, b ", 'a ""', "line\n")]
    paths = [save(f'text,label\nshort,1\n"{x}",0\nshort too,1\n', f"{n}.csv") for n, x in enumerate(texts)]
    assert read_within(paths, 1) == [str(len(text.replace('""', '"'))) for text in texts]


def nested(levels, width=1):
    value = "word"
    for _ in range(levels):
        value = [value] * width
    return value


def cyclic():
    turns = [{"role": "user"}]
    turns[0]["content"] = [turns, turns]
    return turns


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (cyclic, "row 2 contains itself"),
        (lambda: nested(101), "row 2: nested past the limit"),
        (lambda: nested(5000), "row 2: nested past the limit"),
        (lambda: nested(60, width=2), "row 2: a record is past the limit"),
        (lambda: np.broadcast_to(0, (10**6, 10**6)), "row 2: a record is past the limit"),
        (lambda: 10**5000, "row 2: a record is past the limit"),
    ],
)
def test_records_in_memory_have_the_limits_of_a_file(make, message):
    # In the second list the value is also a row of the wrong kind, which a message would print.
    for held in ([{"text": "fine"}, {"text": make()}], [{"text": "fine"}, [make()]]):
        with (
            pytest.raises(UserError, match=message),
            in_memory.as_files({"held": in_memory.rows_of(held, "held")}),
        ):
            pass


def test_a_record_in_memory_just_within_the_limit_is_read():
    with in_memory.as_files({"held": in_memory.rows_of([{"text": nested(99)}], "held")}):
        assert cells("held") == [[nested(99)]]
