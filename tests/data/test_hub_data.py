"""Data sets on a hub on loopback."""

import csv
import shutil

import datasets
import huggingface_hub
import pytest

import trainer
from tests.callbacks.test_callbacks import Recorder
from tests.hub.test_hub import hub  # noqa: F401
from tests.support import jobs
from tests.support.mock_hub import MODEL
from trainer.data import readers
from trainer.data.files import hub as hub_data
from trainer.jobs.job import Job

PATH = f"hf://datasets/{MODEL}"
CARD = """---
configs:
- config_name: films
  data_files:
  - {split: train, path: films/a.csv}
  - {split: test, path: films/b.csv}
- config_name: books
  data_files:
  - {split: train, path: books/*.csv}
dataset_info:
- config_name: books
- config_name: films
  features:
  - {name: text, dtype: string}
  - name: label
    dtype: {class_label: {names: [sad, glad]}}
---
"""


def forget_downloads():
    """As in a new process."""
    for cached in (hub_data._builder_of, hub_data._prepare_split, hub_data._download_files):
        cached.cache_clear()
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.fixture(autouse=True)
def data_hub(hub, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, name, tmp_path / "datasets-cache")
    forget_downloads()
    return hub


def write_csv(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return str(path)


def texts_in(dataset):
    return [row.values[0] for row in readers.open_table(dataset.split.path, trainer.Config().data).rows()]


@pytest.mark.slow
def test_it_gives_its_csvs_losses_and_resumes_after_the_main_branch_has_moved(zoo, data_hub, tmp_path):
    records = [*zoo.records("classification"), {"text": "None", "label": "red"}]
    records = [
        record | {"label": "0" * len(record["label"]) + str(len(record["label"]))} for record in records
    ]
    train = write_csv(tmp_path / "repo/train.csv", records)
    test = write_csv(tmp_path / "repo/test.csv", records[:7])
    settings = zoo.job(shallow=True, Data_train=train, Data_eval=test)
    wanted = jobs.run(tmp_path / "local", settings)
    first = data_hub.push(tmp_path / "repo")
    settings |= {"Data_train": PATH, "Data_eval": PATH}
    with pytest.raises(trainer.Interrupted):
        trainer.run(
            jobs.config(settings, Run_output_dir=str(tmp_path / "run")), callbacks=[Recorder(2, "stop")]
        )

    write_csv(tmp_path / "repo/train.csv", records[::2])
    moved = data_hub.push(tmp_path / "repo")
    shutil.rmtree(tmp_path / "datasets-cache")
    forget_downloads()
    resumed = jobs.run(tmp_path / "run", settings)
    assert resumed.json("status.json")["resumed_from"] == 2
    assert resumed.json("job.json")["commits"] == {PATH: first}
    jobs.assert_same_run(resumed, wanted, tolerance=0)
    assert resumed.json("eval.json") == wanted.json("eval.json")
    with pytest.raises(trainer.UserError, match="Data.train has other content"):
        jobs.run(resumed.folder, settings, Data_revision=moved)


@pytest.fixture
def with_subsets(data_hub, tmp_path):
    write_csv(
        tmp_path / "repo/films/a.csv", [{"text": f"w{each} w2", "label": each % 2} for each in range(4)]
    )
    write_csv(tmp_path / "repo/films/b.csv", [{"text": "w7 w7", "label": 1}])
    write_csv(
        tmp_path / "repo/books/0.csv", [{"text": "w8 w8", "label": "sad"}, {"text": "w9 w9", "label": "glad"}]
    )
    write_csv(
        tmp_path / "repo/loose/train.csv", [{"text": "w1 w1", "label": "a"}, {"text": "w2 w2", "label": "b"}]
    )
    write_csv(tmp_path / "repo/loose/test.csv", [{"text": "w3 w3", "label": "a"}])
    (tmp_path / "repo/README.md").write_text(CARD)
    data_hub.push(tmp_path / "repo", "v1")
    data_hub.push(tmp_path / "repo")


@pytest.mark.slow
def test_splits_subsets_files_and_class_names(zoo, with_subsets):
    def read(**settings):
        job = Job(jobs.config(zoo.job(shallow=True, **settings)), "train")
        return job.task.classes(), *job.datasets.for_training()

    classes, train, test = read(Data_train=PATH, Data_eval=PATH, Data_subset="films", Data_revision="v1")
    assert (classes, len(train.examples), texts_in(test)) == (["sad", "glad"], 4, ["w7 w7"])
    _, train, _ = read(Data_train=None, Data_mixture={f"{PATH}:films::all": 1, f"{PATH}@v1:books": 1})
    assert [len(source.examples) for source in train.sources] == [5, 2]
    _, train, test = read(Data_train=f"{PATH}/loose", Data_eval=f"{PATH}/loose")
    assert (len(train.examples), len(test.examples)) == (2, 1)
    assert texts_in(read(Data_train=f"{PATH}/books/*.csv")[1]) == ["w8 w8", "w9 w9"]


@pytest.mark.slow
def test_what_cannot_be_read_is_named(zoo, data_hub, with_subsets, tmp_path):
    script = tmp_path / "scripted" / f"{MODEL.partition('/')[2]}.py"
    script.parent.mkdir()
    script.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    data_hub.push(script.parent, "script")
    for settings, message in (
        ({}, "Data.subset.*films"),
        ({"Data_subset": "songs"}, "Data.subset.*books"),
        ({"Data_subset": "books", "Data_eval": PATH}, "has the splits train.*Data.eval_share"),
        ({"Data_subset": "films", "Data_revision": "v9"}, "Data.revision"),
        ({"Data_train": "hf://datasets/someone/else"}, "could not be fetched"),
        ({"Data_train": f"{PATH}/films/c.csv"}, f"{PATH}@.*/films/c.csv does not exist"),
        ({"Data_train": "hf://someone/else"}, "OWNER/NAME"),
        ({"Data_revision": "script"}, "script, which is never run"),
    ):
        with pytest.raises(trainer.UserError, match=message):
            jobs.run(tmp_path / "run", zoo.job(shallow=True, Data_train=PATH) | settings)
    assert not (tmp_path / "ran").exists()
