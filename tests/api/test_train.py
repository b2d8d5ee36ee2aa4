"""trainer.train, settings as a dict, and running a cell again with a changed setting."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trainer
from tests.callbacks.test_callbacks import Recorder
from tests.support import jobs
from tests.support.storage_fixtures import *  # noqa: F403
from trainer import storage
from trainer.api.keywords import resolve_keywords


@pytest.fixture
def train(zoo, tmp_path):
    def train(**settings):
        given = {"model": zoo.model(shallow=True), "train": zoo.data(), "output_dir": tmp_path / "run"}
        return trainer.train("classification", **given | {"batch_size": 8, "steps": 3} | settings)

    return train


def test_it_gives_the_run_of_the_tasks_gin_file(zoo, tmp_path, train):
    frame = pd.DataFrame(zoo.records("classification"))
    model = train(train=frame, eval=frame, learning_rate=np.float64(3e-3), log_every=1)
    settings = {"Model_name": zoo.model(shallow=True), "Data_train": zoo.data(), "Data_eval": zoo.data()}
    settings |= {"Training_batch_size": 8, "Training_steps": 3, "Training_log_every": 1}
    settings |= {"Optimizer_learning_rate": 3e-3, "Run_output_dir": str(tmp_path / "gin")}
    scores = trainer.run(trainer.load_config(["gin/tasks/classification.gin"], jobs.bindings(settings)))
    jobs.assert_same_run(jobs.Output(tmp_path / "run"), jobs.Output(tmp_path / "gin"), tolerance=0)
    assert model.scores == scores
    assert model.predict("w1 w2") == trainer.load(tmp_path / "gin").predict("w1 w2")


def test_a_dict_and_a_single_file_give_the_same_config_as_bindings():
    values = {"Data.train": Path("a 'b'.csv"), "Training.steps": np.int64(4), "WandB.project": "mine"}
    bindings = ["Data.train=\"a 'b'.csv\"", "Training.steps=4", "WandB.project='mine'"]
    file = "gin/tasks/embedding.gin"
    assert trainer.load_config(Path(file), values) == trainer.load_config([file], bindings)


@pytest.mark.parametrize(
    ("task", "settings", "wanted"),
    [
        ("preference", ["beta", "Model.revision"], ["Preference.beta", "Model.revision"]),
        ("grpo", ["beta", "temperature"], ["GRPO.beta", "Generation.temperature"]),
        ("tagging", ["teacher", "weight"], ["Distillation.teacher", "Distillation.weight"]),
    ],
)
def test_a_keyword_belongs_to_the_task_that_is_run(task, settings, wanted):
    config = trainer.load_config(f"gin/tasks/{task}.gin")
    assert list(resolve_keywords(dict.fromkeys(settings), config)) == wanted


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("clasification", {}, "Did you mean classification"),
        ("classification", {"learning_rat": 1}, "Did you mean Optimizer.learning_rate"),
        ("classification", {"lr": 1}, "Did you mean Optimizer.learning_rate"),
        ("tagging", {"label_smoothing": 0.1}, "which this tagging job does not use"),
        ("classification", {"revision": "v2"}, "could be Model.revision or Data.revision"),
        ("classification", {"Training.stepz": 1}, "Did you mean Training.steps"),
        ("classification", {"epochs": "3"}, "Training.epochs is '3', but must be a number"),
        ("classification", {"train": "someone/reviews"}, 'write "hf://datasets/someone/reviews"'),
    ],
)
def test_a_wrong_argument_gets_the_right_one(zoo, tmp_path, task, settings, message):
    with pytest.raises(trainer.UserError, match=message):
        trainer.train(task, model=zoo.model(shallow=True), output_dir=tmp_path, **settings)


@pytest.mark.slow
def test_overwrite_replaces_only_a_different_job_and_only_our_files(zoo, tmp_path, train):
    run = jobs.Output(tmp_path / "run")
    with pytest.raises(trainer.Interrupted):
        train(lora_rank=2, overwrite=True, log_every=1, callbacks=[Recorder(2, "stop")])
    train(lora_rank=2, overwrite=True)
    assert run.json("status.json")["resumed_from"] == 2
    own = [
        tmp_path / "run" / name for name in ("notes.txt", "model/notes.txt", "checkpoints/step-3/notes.txt")
    ]
    for file in own:
        file.write_text("mine")
    Path(run.path("model/README.md")).write_text("My card")

    with pytest.raises(trainer.UserError, match="(?s)lora_rank was 2.*set Run.overwrite=True"):
        train()
    for settings, message in (
        ({"label_column": "none"}, "none"),
        ({"best_metric": "f2", "eval_share": 0.3}, "not scored"),
        ({"model": run.model}, "would remove"),
    ):
        with pytest.raises(trainer.UserError, match=message):
            train(overwrite=True, **settings)
        assert run.checkpoints().steps() == [3, 2] and run.weights

    rows = [{"review": each["text"], "mood": each["label"][0]} for each in zoo.records("classification")]
    assert train(train=rows, steps=2, overwrite=True).labels == ["b", "g", "r"]
    train(train=rows, steps=2, output_dir=tmp_path / "fresh")
    jobs.assert_same_run(run, jobs.Output(tmp_path / "fresh"), tolerance=0)
    assert run.checkpoints().steps() == [2] and not Path(run.path("adapter")).exists()
    assert [file.read_text() for file in own] == ["mine"] * 3
    assert Path(run.path("backups/1/model/README.md")).read_text() == "My card"


@pytest.mark.slow
def test_a_finished_run_without_evaluation_data_exports_a_new_threshold(train):
    rows = [{"text": f"w{number} w2", "labels": ["a", "b"][: 1 + number % 2]} for number in range(8)]
    assert train(train=rows, threshold=0.999).predict("w1")["label"] == []
    assert train(train=rows, threshold=0.001).predict("w1")["label"] == ["a", "b"]


@pytest.mark.slow
def test_overwrite_shortens_a_run_on_cloud_storage(remote, train):
    run = jobs.Output(storage.join(remote, "run"))
    train(output_dir=run.folder, eval_share=0.3)
    train(output_dir=run.folder, eval_share=0.3, steps=2, overwrite=True)
    assert run.column("step") == run.checkpoints().steps() == [2]


@pytest.mark.slow
def test_the_optuna_example_finds_a_rate(zoo, tmp_path, monkeypatch, capsys):
    flags = [
        "--model",
        zoo.model(shallow=True),
        "--data",
        zoo.data(rows=60),
        "--trials",
        "3",
        "--epochs",
        "2",
    ]
    monkeypatch.setattr(sys, "argv", ["", *flags, "--folder", str(tmp_path)])
    runpy.run_path(str(jobs.ROOT / "examples/optuna_search.py"), run_name="__main__")
    losses = {run: jobs.Output(run).json("eval.json")["loss"] for run in tmp_path.glob("rate-*")}
    assert len(set(losses.values())) == 3
    assert str(min(losses, key=losses.get)) in capsys.readouterr().out
