"""Rows in memory, datasets folders and TFRecord files: each gives what the same rows in a CSV give."""

import gzip
import random
import struct

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs
from tests.support.traps import Trap
from tests.support.zoo import LABELS
from trainer.config import Data
from trainer.data import readers
from trainer.data.readers import in_memory
from trainer.errors import Interrupted, UserError
from trainer.jobs.job import Job


def example_of(record):
    features = {}
    for name, cell in record.items():
        values = cell if isinstance(cell, list) else [cell]
        if isinstance(values[0], str | bytes):
            encoded = [value.encode() if isinstance(value, str) else value for value in values]
            features[name] = {"bytes_list": {"value": encoded}}
        else:
            features[name] = {
                "float_list" if isinstance(values[0], float) else "int64_list": {"value": values}
            }
    features = {name: tf.train.Feature(**kind) for name, kind in features.items()}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write_tfrecord(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record if isinstance(record, bytes) else example_of(record))
    return str(path)


def with_class_names(records):
    return datasets.Dataset.from_list(records).class_encode_column("label")


def rows(path):
    table = readers.open_table(str(path), Data())
    return [dict(zip(table.columns, row.values, strict=True)) for row in table.rows()]


def rows_held(held):
    with in_memory.as_files({"held": in_memory.rows_of(held, "held")}):
        return rows("held")


@pytest.fixture(scope="module")
def from_csv(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("csv")
    for name, count in (("train", 21), ("eval", 7)):
        pd.DataFrame(zoo.records("classification", count)).to_csv(folder / f"{name}.csv", index=False)
    settings = zoo.job(shallow=True, Data_train=None, Training_steps=4)
    files = {f"Data_{name}": str(folder / f"{name}.csv") for name in ("train", "eval")}
    return settings, jobs.run(folder / "run", settings, **files)


def run_on(folder, settings, data, mode="train"):
    trainer.run(jobs.config(settings, Run_output_dir=str(folder)), mode, data=data)
    return jobs.Output(folder)


def assert_as_csv(output, wanted):
    jobs.assert_same_run(output, wanted, 0)
    assert output.json("eval.json") == wanted.json("eval.json")


@pytest.mark.parametrize(
    "held",
    [
        pd.DataFrame,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (list, pa.Table.from_pylist, with_class_names)
        ),
    ],
)
def test_rows_in_memory_give_the_csvs_run(zoo, from_csv, tmp_path, held):
    settings, wanted = from_csv
    data = {"train": held(zoo.records("classification")), "eval": held(zoo.records("classification", 7))}
    assert_as_csv(run_on(tmp_path, settings, data), wanted)


def test_a_folder_of_splits_gives_the_csvs_run(zoo, from_csv, tmp_path):
    settings, wanted = from_csv
    splits = {"test": 3, "train": 21, "validation": 7}
    saved = datasets.DatasetDict(
        {name: with_class_names(zoo.records("classification", count)) for name, count in splits.items()}
    )
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 3})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: row)  # which leaves its cache there
    output = jobs.run(
        tmp_path / "run", settings, Data_train=str(tmp_path / "saved"), Data_eval=str(tmp_path / "saved")
    )
    assert_as_csv(output, wanted)
    assert list(output.json("model/config.json")["id2label"].values()) == LABELS["classification"]


@pytest.mark.slow
def test_tfrecord_files_give_the_csvs_run(zoo, from_csv, tmp_path):
    settings, wanted = from_csv
    train = write_tfrecord(tmp_path / "train-00000-of-00001", zoo.records("classification"))
    evaluation = write_tfrecord(tmp_path / "eval.tfrecord.gz", zoo.records("classification", 7), "GZIP")
    assert_as_csv(jobs.run(tmp_path / "run", settings, Data_train=train, Data_eval=evaluation), wanted)


@pytest.mark.slow
def test_a_run_on_records_resumes_on_a_data_frame_and_refuses_other_rows(
    zoo, from_csv, tmp_path, monkeypatch
):
    settings, wanted = from_csv
    records = zoo.records("classification")
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        Trap("step", 2, "SIGTERM").set(patch.setattr)
        run_on(tmp_path, settings, {"train": records})
    with pytest.raises(UserError, match="Data.train has other content"):
        run_on(tmp_path, settings, {"train": records[::-1]})
    with pytest.raises(UserError, match="stands for data in memory"):
        trainer.run(trainer.load_config([str(tmp_path / "config.gin")]))
    output = run_on(tmp_path, settings, {"train": pd.DataFrame(records)})
    assert output.json("status.json")["resumed_from"] == 2
    jobs.assert_same_run(output, wanted, 0)


def test_random_rows_come_back_from_every_holder(tmp_path):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('ab "\\\n\r\t,é😀\u2028\0', k=rng.randint(1, 9)))

    for number in range(5):
        records = [
            {
                "count": rng.randint(-(2**40), 2**40),
                "score": rng.randint(0, 50) / 10 + 0.05,
                "text": text(),
                "words": [text(), text()],
            }
            for _ in range(rng.randint(1, 40))
        ]
        records = [record | {"score": round(record["score"], 2)} for record in records]
        dataset = datasets.Dataset.from_list(records)
        dataset.save_to_disk(tmp_path / f"saved{number}")
        columns = {name: [record[name] for record in records] for name in records[0]}
        narrow = pd.DataFrame(records).astype({"text": "category"})
        for held in (
            records,
            iter(records),
            columns,
            narrow,
            dataset.to_pandas(),
            dataset,
            dataset.data.table,
        ):
            assert rows_held(held) == records
        assert rows_held(dataset.select(range(len(records))[::-1]).with_format("torch")) == records[::-1]
        assert (
            rows(tmp_path / f"saved{number}")
            == rows(write_tfrecord(tmp_path / str(number), records))
            == records
        )


def test_the_cells_that_data_frames_really_hold():
    frame = pd.DataFrame(
        {
            "text": ["half \ud83d", None, b"caf\xc3\xa9"],
            "label": pd.array([1, 2, None], "Int64"),
            "when": pd.to_datetime(["2026-01-02", None, None]),
            "photo": [object(), np.nan, np.float32(4.2)],
        },
        dtype=object,
    ).rename_axis("key")
    assert [list(row.values()) for row in rows_held(frame)] == [
        [0, "half \ufffd", 1, "2026-01-02 00:00:00", {"a Python object": "object"}],
        [1, None, 2, None, None],
        [2, "café", None, None, 4.2],
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"validation": []}, "not known.*train, eval, predict"),
        ([{"text": "w1"}], "must be a dict"),
        ({"train": []}, r'data\["train"\] holds no rows'),
        ({"train": 7}, "must be a list of records"),
        ({"train": {"text": "w1", "label": "red"}}, "Put a single record in a list"),
        ({"train": [{"text": "w1 w2", "label": "red"}, "w3"]}, "row 2 is 'w3'"),
        (
            {
                "train": [
                    {"text": "w1 w2", "label": "red"},
                    {"text": "w3 w4", "label": "blue"},
                    {"text": "w5"},
                ]
            },
            r'data\["train"\] row 3 has no label',
        ),
        (
            {"train": datasets.DatasetDict({"all": datasets.Dataset.from_dict({"a": [1]})})},
            "one of its splits: all",
        ),
    ],
)
def test_wrong_data_is_refused_by_name(zoo, tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        run_on(tmp_path, zoo.job(), data)


def test_tags_keep_their_class_names_and_chats_lose_arrows_nulls(zoo, tmp_path):
    kinds = {
        "tokens": datasets.List(datasets.Value("string")),
        "tags": datasets.List(datasets.ClassLabel(names=["O", "B-x"])),
    }
    tagged = datasets.Dataset.from_list([{"tokens": ["w1", "w2"], "tags": [1, 0]}], datasets.Features(kinds))
    tagged.save_to_disk(tmp_path / "saved")
    with in_memory.as_files({"held": in_memory.rows_of(tagged, "held")}):
        for path in ("held", str(tmp_path / "saved")):
            assert [each.tags for each in readers.read_tagged(path, Data())] == [["B-x", "O"]]
    chats = [
        {"messages": [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2", "weight": 1}]}
    ]
    assert rows_held(pa.Table.from_pylist(chats)) == chats


def test_every_cut_or_changed_byte_of_a_tfrecord_is_noticed_or_between_records(tmp_path):
    records = [{"text": "w1 w2", "label": 1}, {"text": "w3", "label": 0}]
    write_tfrecord(tmp_path / "whole", records)
    whole = (tmp_path / "whole").read_bytes()
    first_ends = 16 + struct.unpack_from("<Q", whole)[0]
    packed = gzip.compress(whole)
    damaged = [whole[:end] for end in range(1, len(whole)) if end != first_ends] + [packed[:-3], packed[:30]]
    damaged += [whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :] for place in range(len(whole))]
    for content in damaged:
        (tmp_path / "bad.tfrecord").write_bytes(content)
        with pytest.raises(UserError, match="bad.tfrecord is a damaged"):
            rows(tmp_path / "bad.tfrecord")


def test_a_tfrecord_whose_length_starts_like_gzip_is_read(tmp_path):
    record = {"text": "a" * 35_589}
    record = {"text": "a" * (35_589 + 35_615 - len(example_of(record)))}
    for compression in ("GZIP", ""):
        assert rows(write_tfrecord(tmp_path / "data", [record], compression)) == [record]
    assert (tmp_path / "data").read_bytes().startswith(b"\x1f\x8b")


@pytest.mark.parametrize("length", [10**6, 2**40, 2**64 - 1])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_tfrecord_that_claims_more_bytes_than_it_has_is_refused(tmp_path, length, pack):
    claimed = struct.pack("<Q", length)
    write_tfrecord(tmp_path / "first", [{"text": "w1"}])
    write_tfrecord(tmp_path / "claim", [claimed])  # TensorFlow puts the checksum after these bytes.
    content = (tmp_path / "first").read_bytes() + (tmp_path / "claim").read_bytes()[12:] + b"a few bytes"
    (tmp_path / "data").write_bytes(pack(content))
    with pytest.raises(UserError, match="TFRecord.*record 2.*(ends early|past the limit)"):
        rows(tmp_path / "data")


def test_tfrecords_that_hold_no_text_examples_are_refused(zoo, tmp_path):
    sequence = tf.train.SequenceExample(
        feature_lists={"feature_list": {"words": tf.train.FeatureList()}}
    ).SerializeToString()
    for content, message in [
        ([b"plain words"], "record 1 is no tf.train.Example"),
        ([sequence], "SequenceExample"),
        ([{"text": b"\xff\xd8", "label": number % 2} for number in range(4)], "not UTF-8"),
        ([{"input_ids": [101, number, 102], "label": number % 2} for number in range(9)], "text"),
    ]:
        with pytest.raises(UserError, match=message):
            Job(
                jobs.config(zoo.job(Data_train=write_tfrecord(tmp_path / "odd", content))), "train"
            ).datasets.dataset("train")


def test_a_damaged_datasets_folder_is_refused_by_the_files_name(zoo, tmp_path):
    datasets.DatasetDict({"rest": with_class_names(zoo.records("classification"))}).save_to_disk(
        tmp_path, num_shards={"rest": 2}
    )
    with pytest.raises(UserError, match="holds the splits rest"):
        rows(tmp_path)
    shard = tmp_path / "rest" / "data-00001-of-00002.arrow"
    whole = shard.read_bytes()
    for end in (len(whole) - 8, len(whole) - 100, 50, 2, 0):
        shard.write_bytes(whole[:end])
        with pytest.raises(UserError, match=shard.name):
            rows(tmp_path / "rest")
    (tmp_path / "rest" / "state.json").write_text("{")
    with pytest.raises(UserError, match="state.json is damaged"):
        rows(tmp_path / "rest")
