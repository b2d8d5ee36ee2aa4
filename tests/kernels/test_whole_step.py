"""A tiny model's step through the interpreted kernels against the plain step, which tests the wiring."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.kernels.interpreter import interpreted
from tests.support import jobs
from trainer.layers.operations import PLAIN
from trainer.models.batch import Batch

pytestmark = pytest.mark.slow

TINY = {"Training_batch_size": 4, "Model_dropout": 0.2, "Hardware_static_shapes": True}


def on_both_paths(session, function, batch):
    found = []
    for operations in (PLAIN, interpreted()):
        session.model.operations = operations
        found.append(tf.function(lambda batch: function(batch), autograph=False)(batch))
    return *found, operations.launcher.launched


def assert_close(ours, plain, tolerance):
    """Against the largest of them, since some gradients are nothing but rounding."""
    ours, plain = tf.nest.flatten(ours), tf.nest.flatten(plain)
    largest = max(np.abs(each).max() for each in plain)
    for index, (found, wanted) in enumerate(zip(ours, plain, strict=True)):
        np.testing.assert_allclose(found, wanted, atol=tolerance * largest, rtol=0, err_msg=f"result {index}")


@pytest.mark.parametrize(
    ("family", "task", "settings", "attention_calls"),
    [
        ("bert", "classification", {}, 2),
        ("albert", "pretraining", {"Model_recompute": True}, 2),
        ("gpt2", "causal_lm", {"Hardware_precision": "float16"}, 2),
        ("gpt2", "classification", {"Model_trainable_layers": 1, "Data_pack": False}, 1),
        ("llama", "causal_lm", {"Model_lora_rank": 2, "Model_recompute": True}, 2),
        ("bart", "seq2seq", {}, 5),
        ("modernbert", "masked_lm", {"Hardware_precision": "float16"}, 3),
        ("deberta-v3", "classification", {}, 0),
        ("gemma2", "causal_lm", {}, 0),
        ("gemma3", "causal_lm", {"Model_recompute": True}, 3),
        ("flan-t5", "seq2seq", {"Hardware_precision": "float16"}, 1),  # only cross-attention has no bias
    ],
    ids=str,
)
def test_gradients_and_losses(zoo, family, task, settings, attention_calls):
    session = jobs.session(zoo.job(task, family, **TINY | settings))
    session.optimizer.loss_scale.scale.assign(16.0)
    jobs.draw_adapters(session)
    batch = jobs.micro_batches(session, session.loader.load_batch(1))[0]
    plain, ours, launched = on_both_paths(session, functools.partial(jobs.gradients, session), batch)

    tolerance = 1e-2 if "Hardware_precision" in settings else 1e-5
    assert_close(ours[0], plain[0], tolerance)
    assert_close(ours[1], plain[1], tolerance)
    assert launched["attention", "backward"] == attention_calls
    assert launched["norm", "backward"] and launched["activation", "backward"]
    assert launched["loss", "score"] == (task != "classification")


@pytest.mark.parametrize(("family", "task"), [("roberta", "masked_lm"), ("bart", "seq2seq")])
def test_evaluation(zoo, family, task):
    session = jobs.session(zoo.job(task, family, shallow=True, Data_eval=zoo.data(task, 5), **TINY))
    inference = session.inference
    batch = {name: tf.constant(array[0, 0]) for name, array in inference.loader.load_batch(1).arrays.items()}
    plain, ours, launched = on_both_paths(session, lambda fields: inference.infer(Batch(fields)), batch)
    assert {kernel for kernel, _ in launched} == {"attention", "norm", "activation", "loss"}
    ours = ours.outputs | ours.losses
    for name, wanted in (plain.outputs | plain.losses).items():
        real = batch["picks/labels"] >= 0 if name.startswith("picks/") else ...
        np.testing.assert_allclose(ours[name].numpy()[real], wanted.numpy()[real], rtol=1e-5, err_msg=name)
