"""The update's order and its guards: reduce, unscale, check, clip, apply."""

import json

import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers

import trainer
from tests.support import jobs, reference
from tests.support import zoo as tiny
from trainer import config
from trainer.config.scopes import Run
from trainer.optim.loss_scale import GROWTH_INTERVAL, LossScale
from trainer.optim.optimizer import Optimizer
from trainer.optim.schedules import learning_rate
from trainer.tasks.classification.task import Classification


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant", "one_cycle"])
def test_schedules_equal_pytorchs(schedule):
    stepper = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    if schedule == "one_cycle":
        theirs = torch.optim.lr_scheduler.OneCycleLR(stepper, 0.1, 37, pct_start=0.2, cycle_momentum=False)
    else:
        theirs = transformers.get_scheduler(
            schedule.replace("constant", "constant_with_warmup"), stepper, 8, 37
        )
    settings = config.Optimizer(learning_rate=0.1, schedule=schedule, warmup=0.2)
    for step in range(1, 38):
        assert learning_rate(settings, step, 37) == pytest.approx(theirs.get_last_lr()[0], abs=1e-12)
        stepper.step(), theirs.step()


def with_gradients(session, per_replica):
    """Takes one step in which every gradient of replica i is per_replica[i]."""

    def compute_gradients(micro_batch, wholes):
        value = tf.gather(per_replica, tf.convert_to_tensor(session.store.collectives.rank))
        gradients = {}
        for flat in session.train_step.trained:
            pieces = flat.split(tf.fill(flat.shape, value))
            gradients[flat] = flat.join(pieces)  # which leaves the padding at zero
        return gradients, {"loss": 0.0}

    session.set_plan(session.plan)
    session.train_step.compute_gradients = compute_gradients
    (figures,) = session.runner(jobs.first_call(session, rate_at=lambda _: 0.1)).read_metrics()
    return figures.update


def test_gradients_are_clipped_after_the_reduction(zoo):
    session = jobs.session(zoo.job(Hardware_cpu_replicas=2, Model_trainable_layers=0))
    count = sum(parameter.size for parameter in session.model.trained)
    assert with_gradients(session, [10.0, -3.0]).grad_norm == pytest.approx(7 * count**0.5)
    # Clipped first, the two would cancel and leave the moment at zero.
    np.testing.assert_allclose(session.state()["mean/heads.labels.output.bias"], 0.1 * count**-0.5, rtol=1e-4)


@pytest.mark.parametrize("xla", [False, True])
def test_an_overflow_on_the_last_replica_is_skipped_by_all(zoo, xla):
    settings = zoo.job(Hardware_cpu_replicas=3, Hardware_precision="float16", Model_trainable_layers=0)
    session = jobs.session(settings, Hardware_xla=xla)
    with_gradients(session, [1.0, 1.0, 1.0])
    before = {name: variable.numpy() for name, variable in session.optimizer.state.items()}
    assert with_gradients(session, [1.0, 1.0, np.inf]).skipped_in_a_row == 1
    changed = {"loss_scale/scale": before["loss_scale/scale"] / 2, "loss_scale/quiet": 0, "skipped": 1}
    for name, variable in session.optimizer.state.items():
        for copy in variable.values:
            np.testing.assert_array_equal(copy, changed.get(name, before[name]), err_msg=name)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_steps_that_are_not_finite_leave_pytorchs_run_without_them(compiled, clip_norm):
    random = np.random.default_rng(0)
    start, first, second = random.normal(size=(3, 5, 37)).astype(np.float32)
    weight = tf.Variable(start)
    optimizer = Optimizer(
        {"weight": weight},
        {"weight"},
        config.Optimizer(clip_norm=clip_norm),
        scaled=False,
        new_moment=lambda _, shape: tf.Variable(tf.zeros(shape)),
    )
    apply = tf.function(lambda gradient: optimizer.apply([gradient], tf.constant(0.1), compiled))
    theirs = torch.tensor(start, requires_grad=True)
    their_optimizer = torch.optim.AdamW([theirs], lr=0.1)
    for gradient, fault in ((first, np.nan), (second, np.inf)):
        before = weight.numpy()
        apply(np.where(gradient > 1, np.float32(fault), gradient))
        np.testing.assert_array_equal(weight, before)
        apply(gradient)
        theirs.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([theirs], clip_norm or np.inf)
        their_optimizer.step()
        np.testing.assert_allclose(weight, theirs.detach(), atol=1e-5)


def test_the_loss_scale_doubles_after_a_quiet_stretch():
    scale = LossScale(dynamic=True)
    start = float(scale.scale)
    scale.quiet_steps.assign(GROWTH_INTERVAL - 2)
    seen = [(scale.adjust(tf.constant(True)), float(scale.scale))[1] for _ in range(3)]
    assert seen == [start, 2 * start, 2 * start]


@pytest.mark.parametrize(
    "family", [*(name for name in tiny.FAMILIES if "both-ways" not in name), "bert2bert"]
)
def test_decay_shrinks_matrices_and_spares_norms_and_biases(zoo, family):
    task = tiny.language_task(family)
    session = jobs.session(zoo.job(task, family, Optimizer_weight_decay=5.0))
    before = session.state()
    session.optimizer.apply(
        [tf.zeros(weight.shape) for weight in session.optimizer.weights.values()], 0.1, False
    )
    after = session.state()
    for path in (parameter.path for parameter in session.model.trained):
        weight = after[f"weights/{path}"]
        name = session.job.architecture.name_of(path).lower()
        spared = name.endswith((".bias", ".dt_bias", ".a_log")) or any(
            norm in name for norm in ("norm", ".ln_")
        )
        np.testing.assert_allclose(
            weight, before[f"weights/{path}"] * (1 if spared else 0.5), rtol=1e-6, err_msg=name
        )


class Diverging(Classification):
    """Sound for the first epoch, and NaN from then on."""

    def collate(self, examples, split, epoch):
        return (
            super().collate(examples, split, epoch).updated({"examples/bad": np.full(len(examples), epoch)})
        )

    def losses(self, model, hidden, batch, noise):
        return super().losses(
            model,
            hidden * tf.sqrt(1.0 - 2 * tf.cast(batch["examples/bad"], tf.float32))[:, None],
            batch,
            noise,
        )


def test_fifty_bad_steps_stop_the_run_and_keep_the_last_good_checkpoint(zoo, tmp_path):
    settings = zoo.job(Training_steps=200, Checkpoints_every_steps=3, Run_output_dir=str(tmp_path))
    job = jobs.config(settings)
    job = trainer.Config(**vars(job) | {"run": Run(str(tmp_path), Diverging)})
    with pytest.raises(trainer.TrainerError, match="not finite for 50 steps running.*loss itself"):
        trainer.run(job)
    output = jobs.Output(tmp_path)
    assert output.json("status.json")["state"] == "failed"
    assert output.column("grad_norm")[3:] == [None] * 50 and None not in output.column("grad_norm")[:3]
    assert output.checkpoints().steps() == [3]
    assert all(np.isfinite(array).all() for array in output.checkpoints().latest().arrays.values())


@pytest.mark.parametrize(("rows", "replicas"), [(4, 1), (2, 1), (1, 1), (2, 2), (1, 2)])
def test_uneven_token_counts_give_the_one_mean_in_any_layout(zoo, tmp_path, rows, replicas):
    records = [
        {"tokens": ["w1"] * count, "tags": (tiny.LABELS["tagging"] * 10)[:count]} for count in (2, 3, 20, 30)
    ]
    settings = zoo.job(
        "tagging",
        shallow=True,
        Data_train=tiny.write_jsonl(tmp_path / "four.jsonl", records),
        Data_pack=False,
    )
    settings |= {"Training_steps": 1, "Model_dropout": 0.0, "Model_trainable_layers": 0}
    ours = jobs.run(
        tmp_path / "run", settings, Training_micro_batch_size=rows, Hardware_cpu_replicas=replicas
    )
    model = reference.load(settings["Model_name"], "tagging")
    _, loss = reference.step_loss(model, "tagging", jobs.session(settings).loader.examples(1))
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.classifier.parameters(), 1.0)
    line = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert int(ours.checkpoints().latest().arrays["applied"]) == 1
