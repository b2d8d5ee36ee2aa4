"""The types of the datasets library mean the same in memory, streamed and on disk."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainer.config import Data
from trainer.data import readers
from trainer.data.readers import in_memory
from trainer.data.readers.cells import without_nulls
from trainer.errors import UserError

COLOUR = datasets.ClassLabel(names=["red", "blue"])
FEATURES = datasets.Features(
    {
        "messages": datasets.List(datasets.Json()),
        "tools": datasets.LargeList({"name": datasets.Value("string"), "schema": datasets.Json()}),
        "note": datasets.Json(),
        "label": COLOUR,
        "tags": datasets.List(COLOUR),
    }
)
RECORDS = [
    {
        "messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": None, "weight": 0}],
        "tools": [{"name": "tide", "schema": {"port": {"default": None, "enum": ["a", 1]}}}],
        "note": "plain words",
        "label": 1,
        "tags": [0, 1],
    },
    {"messages": [], "tools": None, "note": "more words", "label": 0, "tags": []},
]


def read(path):
    """The records as the chat tasks get them, and the class names by column."""
    table = readers.open_table(str(path), Data())
    clean = without_nulls if table.fills_with_nulls else lambda cell: cell
    records = [dict(zip(table.columns, map(clean, row.values), strict=True)) for row in table.rows()]
    return records, {table.columns[index]: names for index, names in table.class_names.items()}


def read_held(held):
    with in_memory.as_files({"held": in_memory.rows_of(held, "held")}):
        return read("held")


def test_json_and_class_names_survive_every_holder(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS, FEATURES)
    wanted = (list(dataset), {"label": COLOUR.names, "tags": COLOUR.names})
    assert wanted[0] == RECORDS
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "saved") == read(tmp_path / "a.parquet") == wanted
    stream = dataset.to_iterable_dataset()
    for held in (dataset, dataset.data.table, stream, stream.with_format("numpy"), stream.filter(bool)):
        assert read_held(held) == wanted
    assert read_held(stream.map(dict))[0] == RECORDS


def test_a_stream_loses_the_nulls_that_arrow_filled_in_as_a_dataset_does():
    records = [{"turns": [{"role": "user"}, {"role": "assistant", "weight": 1}]}]
    dataset = datasets.Dataset(pa.Table.from_pylist(records))
    assert read_held(dataset)[0] == read_held(dataset.to_iterable_dataset())[0] == records


def test_a_map_is_a_record(tmp_path):
    column = pa.array([[("role", "user")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"turn": column}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[0] == [{"turn": {"role": "user"}}]


@pytest.mark.parametrize("cell", ['{"cut', "1 2", "[" * 5000])
def test_a_broken_json_cell_is_refused_at_its_row(cell):
    with pytest.raises(UserError, match="held row 2: its JSON"):
        read_held(pa.table({"note": pa.array(["1", cell], pa.json_())}))


def test_bytes_that_are_no_text_are_refused_where_a_text_is_needed(tmp_path):
    pq.write_table(pa.table({"text": ["café".encode(), "café".encode("cp1252")]}), tmp_path / "a.parquet")
    first, second = readers.open_table(str(tmp_path / "a.parquet"), Data()).rows()
    assert readers.text_of(first, 0) == "café"
    with pytest.raises(UserError, match="row 2.*not UTF-8"):
        readers.text_of(second, 0)
