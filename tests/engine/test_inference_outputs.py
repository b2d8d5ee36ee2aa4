"""A task's outputs reach the host with their values, and those that are not finite are an error."""

import dataclasses
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import trainer
from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer.tasks.features.task import Features

slow = pytest.mark.slow


class Constant(Features):
    values = (0.75, -1.875)

    def forward(self, model, batch, noise):
        return tf.cast(batch["examples/real"][:, None] * self.values, tf.bfloat16)

    def outputs(self, model, hidden, batch, split):
        return {"examples/values": hidden}

    def predict(self, record, outputs):
        return {"values": outputs[0]["examples/values"].tolist()}


class Undecided(Constant):
    values = (0.0, float("nan"))

    def outputs(self, model, hidden, batch, split):
        return {"examples/values": tf.argmax(hidden, -1)}


def predict_with(task, zoo, folder):
    config = jobs.config(zoo.job("features", shallow=True), Run_output_dir=str(folder))
    config = dataclasses.replace(config, run=dataclasses.replace(config.run, task=task))
    trainer.run(config, "predict", data={"predict": ["w1"]})
    return jobs.Output(folder).predictions


def test_bfloat16_outputs_keep_their_values(zoo, tmp_path):
    assert predict_with(Constant, zoo, tmp_path) == [{"row": 1, "values": [0.75, -1.875]}]


def test_an_own_task_gets_no_label_from_nan(zoo, tmp_path):
    with pytest.raises(trainer.UserError, match="not finite"):
        predict_with(Undecided, zoo, tmp_path)


@pytest.mark.parametrize(
    ("task", "mode", "settings"),
    [
        ("classification", "predict", {}),
        pytest.param("classification", "eval", {}, marks=slow),
        pytest.param("tagging", "predict", {}, marks=slow),
        pytest.param("masked_lm", "predict", {}, marks=slow),
        pytest.param("causal_lm", "eval", {}, marks=slow),
        pytest.param("causal_lm", "predict", {}, marks=slow),
        pytest.param("causal_lm", "predict", {"Generation_beams": 2}, marks=slow),
    ],
)
def test_an_overflow_is_an_error_and_leaves_no_result(zoo, tmp_path, task, mode, settings):
    settings = zoo.job(task, shallow=True, **settings)
    folder = shutil.copytree(settings["Model_name"], tmp_path / "start")
    # The weights stay finite, and their products do not.
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    huge = {name: np.sign(weight) * np.float32(1e30) for name, weight in weights.items()}
    safetensors.numpy.save_file(huge, folder / "model.safetensors", {"format": "pt"})
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "w1 [MASK] w2", "sentiment": "red"}])
    with pytest.raises(trainer.UserError, match="scores for .*rows.jsonl are not finite"):
        jobs.run(tmp_path / "out", settings | {"Model_name": str(folder), f"Data_{mode}": path}, mode)
    assert not {"predictions.jsonl", "eval.json"} & {file.name for file in tmp_path.rglob("*")}
