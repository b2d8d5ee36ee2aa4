"""A job reads one version of each file, and trusts no cache that has been damaged."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer import UserError
from trainer.data import cache
from trainer.data.record_file import RecordFile
from trainer.hub.files.tensors import open_tensors
from trainer.jobs.job import inference_job, training_job
from trainer.monitoring import console


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))


def edit(file):
    """Other words in as many bytes, under the same date."""
    before = file.stat()
    file.write_text(file.read_text().replace("w1", "w2"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def before_tokenising(patches, act, times=1):
    write, acts = cache.write_examples, [act] * times

    def write_examples(folder, chunks):
        if acts:
            acts.pop()()
        return write(folder, chunks)

    patches.setattr(cache, "write_examples", write_examples)


def encoded(settings):
    _, train, _ = training_job(jobs.config(settings))
    return train.fingerprint, {name: values.tolist() for name, values in train.examples.fields.items()}


def inputs(zoo, folder, form):
    """A job's settings, and one of the files that it trains on."""
    folder.mkdir()
    if form == "file":
        file = Path(shutil.copy(zoo.data(), folder))
        return zoo.job(Data_train=str(file)), file
    if form == "shards":
        for rows in (5, 6):
            file = Path(shutil.copy(zoo.data(rows=rows), folder))
        return zoo.job(Data_train=str(folder / "*.jsonl")), file
    if form == "classes":
        for label in ("red", "blue"):
            file = folder / label / "one.txt"
            file.parent.mkdir()
            file.write_text("w1 w3")
        return zoo.job(Data_train=str(folder)), file
    for name in ("sources.txt", "targets.txt"):
        (folder / name).write_text("w1 w3\nw4 w1\n")
    file = folder / "targets.txt"
    return zoo.job("seq2seq", Data_train=str(folder / "sources.txt"), Data_train_target=str(file)), file


@pytest.mark.parametrize("form", ["file", "shards", "classes", "targets"])
def test_an_edit_between_hashing_and_tokenising_misleads_no_run(zoo, tmp_path, monkeypatch, form):
    settings, file = inputs(zoo, tmp_path / "data", form)
    original = file.read_text()
    before_tokenising(monkeypatch, lambda: edit(file))
    during = encoded(settings)
    file.write_text(original)
    later = encoded(settings)

    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "fresh"))
    assert later == encoded(settings)
    edit(file)
    assert during == encoded(settings) != later


def test_a_file_that_keeps_changing_is_named(zoo, tmp_path, monkeypatch):
    settings, file = inputs(zoo, tmp_path / "data", "file")
    before_tokenising(monkeypatch, lambda: file.write_text(file.read_text() + "\n"), times=9)
    with pytest.raises(UserError, match=f"{file} keeps changing"):
        encoded(settings)


@pytest.mark.slow
@pytest.mark.parametrize("held_out", [False, True])
def test_scores_and_report_are_of_the_file_at_the_start(zoo, tmp_path, monkeypatch, held_out):
    file = Path(shutil.copy(zoo.data(), tmp_path))
    data = {"Data_train": str(file), "Data_eval_share": 0.5} if held_out else {"Data_eval": str(file)}
    settings = zoo.job(shallow=True, Training_steps=1, **data)
    wanted = jobs.run(tmp_path / "unedited", settings)
    rewritten = [{"text": "rewritten", "label": "red"}] * 3
    monkeypatch.setattr(console, "show_summary", lambda _: write_jsonl(file, rewritten))
    output = jobs.run(tmp_path / "run", settings)
    assert output.json("eval.json") == wanted.json("eval.json")
    assert "rewritten" in file.read_text()
    assert "rewritten" not in (tmp_path / "run/report.html").read_text()


def test_predictions_are_of_the_file_at_the_start(zoo, tmp_path, monkeypatch):
    file = Path(shutil.copy(zoo.data("tagging"), tmp_path))
    monkeypatch.setattr(console, "show_summary", lambda _: file.unlink())
    output = jobs.run(tmp_path / "run", zoo.job("tagging", shallow=True), "predict", Data_predict=str(file))
    wanted = [record["tokens"] for record in zoo.records("tagging")]
    assert [line["words"] for line in output.predictions] == wanted


def test_records_of_any_class_are_set_aside():
    class Local(str):
        pass

    spool = RecordFile([["a", {"b": 1}], [Local("c")], [np.int32(4)]])
    assert list(spool) == list(spool) == ["a", {"b": 1}, "c", 4]


def test_any_damaged_file_of_the_token_cache_is_noticed_and_rebuilt(zoo, tmp_path, caplog):
    config = jobs.config(zoo.job(shallow=True, Data_eval=zoo.data()))
    inference_job(config, "eval")
    whole = {file: file.read_bytes() for file in (tmp_path / "cache/tokens").glob("*/*")}
    assert len(whole) > 4
    for file, data in whole.items():
        caplog.clear()
        middle = len(data) // 2
        file.write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
        inference_job(config, "eval")
        assert "is damaged" in caplog.text
        assert file.read_bytes() == data


@pytest.fixture
def own_model(zoo, tmp_path):
    """A job that freezes weights of a model which a test may spoil."""
    settings = zoo.job(shallow=True, Training_steps=1, Model_lora_rank=2)
    return settings | {"Model_name": str(shutil.copytree(settings["Model_name"], tmp_path / "base"))}


def zero_the_weights(model):
    file = Path(model) / "model.safetensors"
    weights = safetensors.numpy.load_file(file)
    file.write_bytes(safetensors.numpy.save({name: 0 * value for name, value in weights.items()}))


def test_frozen_weights_are_exported_as_they_were_at_the_start(own_model, tmp_path, monkeypatch):
    name = "bert.embeddings.word_embeddings.weight"
    wanted = safetensors.numpy.load_file(f"{own_model['Model_name']}/model.safetensors")[name].copy()
    monkeypatch.setattr(console, "show_summary", lambda _: zero_the_weights(own_model["Model_name"]))
    np.testing.assert_array_equal(jobs.run(tmp_path / "run", own_model).weights[name], wanted)


@pytest.mark.parametrize("spoil", [zero_the_weights, shutil.rmtree])
def test_weights_are_never_read_from_a_second_version(own_model, spoil):
    tensors = open_tensors([Path(own_model["Model_name"], "model.safetensors")])
    spoil(own_model["Model_name"])
    with pytest.raises(UserError, match="model.safetensors was changed or removed"):
        tensors["classifier.weight"]()
