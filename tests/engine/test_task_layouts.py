"""Embeddings, preferences and distillation give one result on any layout, with dropout on."""

import numpy as np
import pytest

from tests.parallel.test_sharded_workers import two_workers
from tests.support import jobs
from tests.support.forks import fork_server
from tests.support.layouts import assert_same_figures, assert_same_with
from tests.support.traps import Trap
from trainer.errors import Interrupted, UserError

JOBS = ["embedding", "scored", "preference", "classification", "tagging", "causal_lm"]
TEACHERS = {"classification": "qwen2", "tagging": "distilbert", "causal_lm": "llama"}
THREE = {"Hardware_cpu_replicas": 3, "Training_micro_batch_size": 1}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def forks():
    with fork_server() as server:
        yield server


@pytest.fixture
def job(zoo, plain):
    def of(kind, **more):
        teacher = (
            {"Distillation_teacher": zoo.model(TEACHERS[kind], kind, shallow=True)}
            if kind in TEACHERS
            else {}
        )
        if kind == "preference":  # on unseen random pairs the margin is near 0, and mostly rounding
            more["Data_eval"] = zoo.data(kind)
        # Some biases cancel in these losses, and AdamW would magnify their rounding errors.
        return plain(kind, Optimizer_epsilon=1e-5, **teacher, **more)

    return of


@slow
@pytest.mark.parametrize("kind", JOBS)
def test_three_replicas_with_a_micro_batch_of_one(job, tmp_path, kind):
    assert_same_with(THREE, *job(kind), tmp_path)


@slow
@pytest.mark.parametrize("kind", JOBS)
def test_two_workers_go_on_from_a_stop(job, forks, tmp_path, monkeypatch, kind):
    settings, wanted = job(kind)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        Trap("step", 1, "SIGTERM").set(patch.setattr)
        jobs.run(tmp_path / "run", settings)
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    for worker in two_workers(forks, tmp_path / "run", settings):
        worker.assert_ends(0)
    ours = jobs.Output(tmp_path / "run")
    assert ours.json("status.json")["resumed_from"] < 4
    assert_same_figures(ours, wanted)
    jobs.assert_same_run(ours, wanted)


@slow
@pytest.mark.parametrize(
    ("kind", "more", "layout"),
    [
        ("embedding", {}, THREE | {"Hardware_sharding": "full"}),
        ("embedding", {}, {"Hardware_cpu_replicas": 2, "Hardware_xla": True}),
        ("scored", {}, {"Hardware_cpu_replicas": 2, "Hardware_sharding": "optimizer"}),
        (
            "scored",
            {},
            {"Hardware_xla": True, "Hardware_static_shapes": True, "Training_micro_batch_size": 2},
        ),
        ("embedding", {"Model_lora_rank": 2}, {"Model_recompute": True, "Training_micro_batch_size": 2}),
        (
            "preference",
            {"Model_lora_rank": 2, "Optimizer_learning_rate": 1e-2},
            THREE | {"Hardware_sharding": "full"},
        ),
        ("preference", {}, {"Hardware_xla": True, "Hardware_static_shapes": True}),
        ("causal_lm", {}, THREE | {"Hardware_sharding": "full"}),
        (
            "causal_lm",
            {},
            {"Hardware_cpu_replicas": 2, "Hardware_sharding": "optimizer", "Hardware_xla": True},
        ),
        ("tagging", {}, {"Hardware_xla": True}),
    ],
)
def test_sharding_lora_and_compiling(job, tmp_path, kind, more, layout):
    assert_same_with(layout, *job(kind, **more), tmp_path)


@slow
@pytest.mark.parametrize(
    ("kind", "precision"), [("embedding", "float16"), ("preference", "float16"), ("causal_lm", "bfloat16")]
)
def test_half_precision_stays_close(job, tmp_path, kind, precision):
    settings, wanted = job(kind)
    ours = jobs.run(tmp_path, settings, Hardware_precision=precision, Training_micro_batch_size=2)
    assert ours.losses[0] == pytest.approx(wanted.losses[0], rel=0.01)
    assert np.isfinite(ours.losses).all()
    np.testing.assert_allclose(ours.column("grad_norm")[-1], wanted.column("grad_norm")[-1], rtol=0.3)


@pytest.mark.parametrize(("size", "passes"), [(None, 1), (1, 2)])
def test_a_step_that_is_one_micro_batch_runs_the_model_once(zoo, monkeypatch, size, passes):
    session = jobs.session(zoo.job("embedding", shallow=True, Training_micro_batch_size=size))
    task = session.job.task
    traced = []
    monkeypatch.setattr(task, "forward", lambda *given: traced.append(1) or type(task).forward(task, *given))
    session.runner(jobs.first_call(session)).read_metrics()
    assert len(traced) == passes


@slow
@pytest.mark.parametrize("kind", ["preference", "classification"])
def test_a_held_out_share_keeps_its_own_frozen_scores(job, tmp_path, kind):
    settings, _ = job(kind)
    settings = settings | {
        "Data_eval": None,
        "Data_eval_share": 0.3,
        "Model_dropout": 0.0,
        "Optimizer_learning_rate": 0.0,
    }
    if kind == "classification":  # a teacher that equals its student has nothing to teach
        settings |= {"Distillation_teacher": settings["Model_name"], "Distillation_weight": 1.0}
    output = jobs.run(tmp_path, settings)
    if kind == "classification":
        np.testing.assert_allclose(output.losses, 0, atol=1e-5)
    else:
        np.testing.assert_allclose([*output.losses, output.json("eval.json")["loss"]], np.log(2), atol=1e-5)


@slow
def test_a_resume_refuses_another_teacher(job, zoo):
    settings, wanted = job("tagging")
    with pytest.raises(UserError, match="Distillation.teacher .* has other content"):
        jobs.run(wanted.folder, settings, Distillation_teacher=zoo.model("bert", "tagging"))


@pytest.mark.parametrize("kind", ["embedding", "preference", "classification", "causal_lm"])
def test_a_plan_needs_no_data(zoo, tmp_path, kind):
    teacher = zoo.model(TEACHERS[kind], kind) if kind in TEACHERS else None
    settings = zoo.job(kind, Data_train=None, Distillation_teacher=teacher)
    assert jobs.run(tmp_path, settings, "plan").json("plan.json")["peak_bytes"] > 0
