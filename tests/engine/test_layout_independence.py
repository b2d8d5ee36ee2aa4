"""How a step is laid out never changes the update, dropout included."""

import numpy as np
import pytest

from tests.support import jobs
from tests.support.layouts import assert_same_with

TASKS = ["tagging", "question_answering", "pretraining", "causal_lm", "seq2seq"]
QUICK_TASKS = ["tagging", "causal_lm"]


@pytest.fixture
def job(plain):
    def run_plainly(task):
        # The last block's biases cancel in a softmax over positions, and with its usual epsilon AdamW would
        # magnify their rounding errors.
        return plain(task, Optimizer_epsilon=1e-4) if task == "question_answering" else plain(task)

    return run_plainly


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"Training_micro_batch_size": 1},
        {"Training_micro_batch_size": 3, "Data_pack": False, "Hardware_cpu_replicas": 2},
        {"Hardware_cpu_replicas": 3},
        {"Hardware_xla": None},
        {"Hardware_xla": True, "Hardware_cpu_replicas": 2, "Training_micro_batch_size": 2},
        {"Hardware_static_shapes": True, "Training_micro_batch_size": 2, "Hardware_cpu_replicas": 2},
    ],
    ids=str,
)
def test_classification_in_any_layout(plain, tmp_path, layout):
    settings, wanted = plain("classification")
    ours = assert_same_with(layout, settings, wanted, tmp_path)
    assert ours.json("status.json")["replicas"] == layout.get("Hardware_cpu_replicas", 1)


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=[] if task in QUICK_TASKS else pytest.mark.slow) for task in TASKS]
)
def test_every_task_packed_over_replicas_and_micro_batches(job, tmp_path, task):
    assert_same_with({"Hardware_cpu_replicas": 2, "Training_micro_batch_size": 1}, *job(task), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_every_task_in_one_static_shape_under_xla_with_recomputation(job, tmp_path, task):
    layout = {"Hardware_xla": True, "Hardware_static_shapes": True, "Model_recompute": True}
    assert_same_with(layout | {"Training_micro_batch_size": 3}, *job(task), tmp_path)


@pytest.mark.slow
def test_several_steps_a_call(plain, tmp_path):
    settings, wanted = plain("classification")
    layout = {"Hardware_static_shapes": True, "Training_steps_per_call": 3, "Hardware_cpu_replicas": 2}
    ours = jobs.run(tmp_path, settings, Training_log_every=5, **layout)
    assert ours.losses == pytest.approx([np.mean(wanted.losses)], abs=1e-5)
    assert ours.json("eval.json")["loss"] == pytest.approx(wanted.json("eval.json")["loss"], abs=1e-5)
    jobs.assert_same_weights(ours.weights, wanted.weights)


def test_dropout_is_really_on(plain, tmp_path):
    settings, wanted = plain("classification")
    assert abs(jobs.run(tmp_path, settings, Model_dropout=0.0).losses[0] - wanted.losses[0]) > 1e-3


@pytest.mark.slow
def test_an_empty_replica_is_harmless(zoo, tmp_path):
    settings = zoo.job(rows=5, shallow=True, Training_steps=2)
    jobs.assert_same_run(
        jobs.run(tmp_path / "4", settings, Hardware_cpu_replicas=4), jobs.run(tmp_path / "1", settings)
    )
