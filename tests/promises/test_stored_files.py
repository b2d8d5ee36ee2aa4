"""What users stored with the first release opens whole, and its stopped runs resume."""

import os

import pytest

import trainer
from tests.support import jobs


@pytest.mark.parametrize(
    "layout",
    [
        [],
        ["Hardware.cpu_replicas=2", "Training.micro_batch_size=1"],
        pytest.param(["Hardware.cpu_replicas=3", "Hardware.sharding='full'"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_stopped_run_resumes_to_that_releases_unbroken_run(release, layout):
    scores = trainer.run(trainer.load_config(["stopped/config.gin"], layout))
    resumed = jobs.Output("stopped")
    unbroken = jobs.Output("finished")
    assert resumed.json("status.json")["resumed_from"] == 3
    jobs.assert_same_run(resumed, unbroken, tolerance=1e-5)
    wanted = unbroken.json("eval.json")
    assert scores.pop("loss") == pytest.approx(wanted.pop("loss"), abs=1e-5)
    assert list(scores) == list(wanted)
    assert scores.pop("confusion") == wanted.pop("confusion")
    for name, figures in wanted.pop("per_class").items():
        assert scores["per_class"][name] == pytest.approx(figures)
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted)


def test_a_finished_run_is_known_as_finished_and_left_alone(release):
    weights = (release / "finished/model/model.safetensors").read_bytes()
    assert trainer.run(trainer.load_config(["finished/config.gin"])) == jobs.Output("finished").json(
        "eval.json"
    )
    assert (release / "finished/model/model.safetensors").read_bytes() == weights
    upgraded = jobs.Output("finished")
    assert upgraded.json("training_scores.json") == upgraded.json("eval.json")
    assert set(upgraded.json(".trainer-wrote.json")["wrote"]["model"]) == set(os.listdir(upgraded.model))


def test_its_export_predicts_the_same(release):
    ours = jobs.run("predicted", {"Model_name": "finished/model", "Data_predict": "eval.jsonl"}, "predict")
    for line, wanted in zip(ours.predictions, jobs.Output(release).predictions, strict=True):
        for name, value in wanted.items():
            assert line[name] == pytest.approx(value, abs=1e-5)
