"""Wherever memory runs out, the job goes on in a smaller layout and gives the unbroken result."""

import itertools

import pytest
import tensorflow as tf

from tests.runtime.worker import free_ports, tf_config
from tests.support import jobs
from tests.support.forks import fork_server
from tests.support.layouts import assert_same_figures
from trainer.engine.inference import Inference
from trainer.engine.runner import StepRunner
from trainer.engine.train_step import TrainStep
from trainer.parallel.store import ParameterStore
from trainer.runtime.out_of_memory import is_out_of_memory

pytestmark = pytest.mark.slow

OUT_OF_MEMORY = tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")


def run_out_when(monkeypatch, owner, method, condition):
    original = getattr(owner, method)

    def failing(self, *arguments):
        result = original(self, *arguments)
        if condition(self):
            raise OUT_OF_MEMORY
        return result

    monkeypatch.setattr(owner, method, failing)


def test_if_no_micro_batch_fits_the_level_of_sharding_rises(plain, tmp_path, monkeypatch):
    settings, wanted = plain("classification")
    calls = itertools.count(1)
    # The first failure comes after a save, so each level must also take up the one before's checkpoint.
    run_out_when(
        monkeypatch, StepRunner, "__call__", lambda runner: next(calls) > 2 and runner.plan.sharding != "full"
    )
    layout = {"Hardware_cpu_replicas": 2, "Training_micro_batch_size": 1, "Checkpoints_every_steps": 2}
    ours = jobs.run(tmp_path, settings, Model_recompute=True, **layout)
    assert ours.json("status.json")["sharding"] == "full"
    jobs.assert_same_run(ours, wanted)


def test_if_the_state_does_not_fit_the_level_rises_at_once(plain, tmp_path, monkeypatch, caplog):
    settings, wanted = plain("classification")
    run_out_when(monkeypatch, ParameterStore, "allocate", lambda store: not store.flats[0].is_sharded)
    ours = jobs.run(tmp_path, settings, Hardware_cpu_replicas=2)
    assert ours.json("status.json")["sharding"] == "optimizer"
    assert caplog.text.count("ran out of memory") == 1
    jobs.assert_same_run(ours, wanted)


def test_the_last_evaluation_runs_out_and_the_best_weights_are_exported(zoo, tmp_path, monkeypatch):
    settings = zoo.job(shallow=True, Data_eval=zoo.data(rows=7), Data_pack=False, Training_eval_every=3)
    # This count never improves, so step 3 is the best.
    settings |= {"Training_best_metric": "examples", "Training_greater_is_better": True}
    wanted = jobs.run(tmp_path / "unbroken", settings)
    evaluations = itertools.count(1)
    # One checks the metric's name, two follow steps 3 and 5, and the fourth scores what is exported.
    run_out_when(monkeypatch, Inference, "_run", lambda _: next(evaluations) == 4)
    ours = jobs.run(tmp_path / "retried", settings)
    assert next(evaluations) > 5
    assert_same_figures(ours, wanted)
    jobs.assert_same_run(ours, wanted)


def test_a_frozen_models_scoring_runs_out(zoo, tmp_path, monkeypatch, caplog):
    settings = zoo.job("preference", shallow=True, Data_pack=False)
    wanted = jobs.run(tmp_path / "unbroken", settings)
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    run_out_when(monkeypatch, Inference, "_run", lambda inference: inference.plan.micro_batch_size > 4)
    jobs.assert_same_run(jobs.run(tmp_path / "retried", settings), wanted)
    assert "ran out of memory" in caplog.text


def test_a_search_for_the_rate_runs_out(zoo, tmp_path, monkeypatch):
    settings = zoo.job(shallow=True, Data_pack=False)
    wanted = jobs.run(tmp_path / "unbroken", settings, "find_lr").json("find_lr.json")
    calls = itertools.count(1)
    run_out_when(monkeypatch, StepRunner, "__call__", lambda _: next(calls) == 5)
    ours = jobs.run(tmp_path / "retried", settings, "find_lr").json("find_lr.json")
    assert ours["losses"][:50] == pytest.approx(wanted["losses"][:50], abs=1e-4)


def run_out_above_two_rows():
    """As on a card, a program of static shapes fails on its first call."""
    run = TrainStep.run

    def greedy(train_step, step, *more):
        rows = next(field.shape[0] for field in step.fields if field.name == "tokens/ids")
        size = tf.cast(step.buffer[0, 0] > 0, tf.int64) + (2**50 if rows > 2 else 1)
        with tf.control_dependencies([tf.fill([size], 1.0)]):
            return run(train_step, step, *more)

    TrainStep.run = greedy


def test_one_worker_runs_out_and_both_go_on(plain, tmp_path):
    settings, wanted = plain("classification")
    settings = settings | {"Hardware_xla": True, "Hardware_static_shapes": True, "Data_pack": False}
    ports = free_ports(2)
    with fork_server() as forks:
        workers = [
            forks.start(tmp_path, settings, environment=tf_config(ports, index), first=first)
            for index, first in enumerate([None, run_out_above_two_rows])
        ]
        for worker in workers:
            worker.assert_ends(0, "ran out of memory")
    ours = jobs.Output(tmp_path)
    assert ours.json("status.json")["micro_batch_size"] == 2
    jobs.assert_same_run(ours, wanted)


def test_a_full_disk_is_not_taken_for_a_full_device(zoo):
    runtime = jobs.session(zoo.job(shallow=True)).runtime
    full_disk = tf.errors.ResourceExhaustedError(None, None, "/cache/entry.pb; No space left on device")
    assert is_out_of_memory(OUT_OF_MEMORY, runtime) and not is_out_of_memory(full_disk, runtime)
