"""A folder gives the split that fits, never the trainer's own files, and a partitioned table whole."""

import json
import shutil
from pathlib import Path

import datasets.data_files
import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests.support import jobs
from tests.support.reading import cells, examples
from trainer.commands import compare
from trainer.config import Data
from trainer.data import readers
from trainer.data.files import own_outputs
from trainer.errors import UserError
from trainer.jobs.job import training_job
from trainer.migrations.outputs import SIGNATURES

PROMISES = Path(__file__).parents[2] / "promises"


def make(save, names):
    for name in names.split():
        save("some words\n" if name.endswith(".txt") else "text,label\nsome words,a\n", f"set/{name}")


def chosen(folder, role):
    files = readers.source_files(readers.split_folder(str(folder), role))
    return sorted(str(file.relative_to(folder)) for file in files)


# The files for training, evaluating and predicting, and those for nothing.
LIKE_DATASETS = [
    ("train-00000-of-00002.csv train-00001-of-00002.csv", "", "test-00000-of-00001.csv", ""),
    ("train.csv", "dev.csv", "test.csv", "README.md sample_submission.csv"),
    ("imdb_train.csv.gz", "imdb.valid.csv.gz", "imdb-test.csv.gz", ""),
    ("train/a.csv train/b.csv", "val/a.csv", "test/a.csv", "LICENSE"),
    ("training_set/a.csv", "", "testing_set/train-0.csv", ""),
    ("data/train-00000-of-00001.csv", "", "data/test-00000-of-00001.csv", "data/extra-00000-of-00001.csv"),
    ("data/train/neg/1.txt data/train/pos/test.txt", "", "data/test/neg/1.txt", "data/words.vocab"),
    ("neg/train/1.txt pos/train/1.txt", "", "neg/test/1.txt pos/test/1.txt", ""),
]
OTHERS = [
    ("Train.csv", "", "TestSet.csv", ""),
    ("eng.train", "eng.testa", "eng.testb", ""),
    ("training_data/train.csv", "", "training_data/test.csv", ""),
    ("split=train/part-0.csv", "", "split=test/part-0.csv", ""),
    ("train/car/1.txt train/train/1.txt", "", "test/car/1.txt test/train/1.txt", ""),
]


@pytest.mark.parametrize("layout", LIKE_DATASETS + OTHERS)
def test_each_role_gets_its_split(save, tmp_path, layout):
    make(save, " ".join(layout))
    train, validation, test, _ = (names.split() for names in layout)
    folder = tmp_path / "set"
    assert [chosen(folder, role) for role in ("train", "eval", "predict")] == [
        train,
        validation or test,
        test,
    ]
    assert len(readers.source_files(f"{folder}::all")) == len(" ".join(layout).split())
    if layout in LIKE_DATASETS:
        patterns = datasets.data_files.get_data_patterns(str(folder))["train"]
        theirs = datasets.data_files.DataFilesList.from_patterns(patterns, str(folder))
        assert sorted(theirs) == [str(folder / name) for name in train]


@pytest.mark.parametrize("form", ["train/{}/1.txt", "data/train/{}/1.txt", "{}/train/1.txt", "data/{}/1.txt"])
def test_class_folders_keep_their_classes_wherever_the_split_is(save, tmp_path, form):
    make(
        save,
        " ".join(each.format(x) for x in ("neg", "pos") for each in {form, form.replace("train", "test")}),
    )
    path = readers.split_folder(str(tmp_path / "set"), "train")
    assert examples(path) == [("some words", "neg"), ("some words", "pos")]


@pytest.mark.parametrize(
    "names",
    [
        "a.txt blood_test.txt train_ride.txt",
        "car/1.txt plane/1.txt train/1.txt",
        "label=test/0.csv label=train/0.csv",
        "contest.csv restrain.csv",
        "part-00000-of-00002.csv part-00001-of-00002.csv",
    ],
)
def test_words_that_only_look_like_splits_leave_no_file_out(save, tmp_path, names):
    make(save, names)
    assert chosen(tmp_path / "set", "train") == names.split()


@pytest.mark.parametrize(
    ("names", "role", "message"),
    [
        ("dev.csv test.csv", "train", 'no "train".*::all'),
        ("test.csv", "train", 'no "train"'),
        ("train.csv", "eval", "set::train"),
        ("reviews.csv reviews_test.csv", "train", "in no split, such as reviews.csv"),
        ("book.txt book_test.txt", "train", "in no split, such as book.txt"),
        ("train_sft-00000-of-00001.csv train_gen-00000-of-00001.csv", "train", "train_gen, train_sft"),
        ("train.csv train.tsv test.csv", "train", "both train.csv and train.tsv"),
    ],
)
def test_a_folder_that_leaves_doubt_is_refused(save, tmp_path, names, role, message):
    make(save, names)
    with pytest.raises(UserError, match=message):
        chosen(tmp_path / "set", role)


def test_a_split_can_be_named_and_tables_may_lie_below_data(save, tmp_path):
    make(save, "train.csv test.csv")
    assert readers.source_files(f"{tmp_path}/set::test") == [tmp_path / "set/test.csv"]
    save("# About", "other/README.md")
    save('{"text": "a"}', "other/data/all.jsonl")
    assert cells(str(tmp_path / "other")) == [["a"]]


def test_a_job_trains_and_evaluates_on_the_splits_of_one_folder(zoo, save, tmp_path):
    for name, count in (("train", 8), ("test", 4)):
        save(pd.DataFrame(zoo.records("classification", count)).to_csv(index=False), f"set/{name}.csv")
    settings = zoo.job(shallow=True, Data_train=str(tmp_path / "set"), Data_eval=str(tmp_path / "set"))
    _, train, evaluation = training_job(jobs.config(settings))
    assert (len(train.examples), len(evaluation.examples)) == (8, 4)
    with pytest.raises(UserError, match="includes test.csv, which Data.eval names"):
        training_job(jobs.config(settings, Data_train=str(tmp_path / "set/*.csv")))


def test_a_partitioned_table_is_read_as_pyarrow_reads_it(tmp_path):
    frame = pd.DataFrame(
        {
            "text": list("abcde"),
            "year": [2023, 2024, 2024, 2024, 7],
            "label": ["x/y z", "test", "train", "test", "é"],
        }
    )
    frame.to_parquet(tmp_path, partition_cols=["year", "label"], index=False)
    (tmp_path / "_SUCCESS").touch()
    wanted = sorted(list(row.values()) for row in pq.read_table(tmp_path).to_pylist())
    for path in (readers.split_folder(str(tmp_path), "train"), f"{tmp_path}/**/*.parquet"):
        assert readers.open_table(path, Data()).columns == ["text", "year", "label"]
        assert sorted(cells(path)) == wanted == frame.values.tolist()


def test_a_renamed_partition_meets_no_stale_cache(zoo, save, tmp_path):
    for label in ("blue", "red"):
        save(f"text\nw1 w2 {label}\n", f"set/label={label}/part=0/rows.csv")
    config = jobs.config(zoo.job(shallow=True, Data_train=str(tmp_path / "set"), Data_label_column="label"))
    assert training_job(config)[0].task.classes() == ["blue", "red"]
    (tmp_path / "set/label=red").rename(tmp_path / "set/label=rose")
    assert training_job(config)[0].task.classes() == ["blue", "rose"]


@pytest.mark.parametrize("where", ["run", "runs/first", "."])
def test_runs_exports_and_caches_are_never_read(save, tmp_path, monkeypatch, where):
    folder = tmp_path / "texts"
    finished = PROMISES / "release_1/finished"
    shutil.copytree(finished, folder / where)
    shutil.copytree(finished / "model", folder / "a copied export")
    shutil.copytree(PROMISES / "release_2/causal_lm/stopped", folder / "stopped")
    save(json.dumps({"row": 1}), f"texts/{where}/predictions.jsonl")
    save(compare.SIGNATURE, f"texts/{compare.PAGE}")
    monkeypatch.setenv("TRAINER_CACHE", str(folder / "cache"))
    for name in ("cache/xla/program", "former/tokens/" + "0" * 32 + ".lock", "former/downloads/a.txt"):
        save("ours", f"texts/{name}")
    theirs = [Path(save("words", f"texts/{name}")) for name in ("a.txt", "model/b.txt", "status.json")]
    if where == ".":  # There the last two names are the run's.
        shutil.copy(finished / "status.json", folder)
        theirs = theirs[:1]
    for path in (folder, folder / "**/*", folder / "*"):
        assert readers.source_files(str(path)) == theirs
    with pytest.raises(UserError, match="only this trainer's own outputs"):
        readers.source_files(f"{folder}/**/*.jsonl")


def test_the_readers_marks_are_among_the_signatures_of_our_files():
    assert all(words in SIGNATURES[name] for name, words in own_outputs.OUTPUT_FOLDER_MARKS.items())
