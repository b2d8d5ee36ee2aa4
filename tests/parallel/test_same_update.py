"""Sharding is layout: on three CPU replicas, each level gives one device's run."""

import json

import numpy as np
import pytest
import tensorflow as tf
import transformers

from tests.kernels.interpreter import interpreted
from tests.support import jobs
from tests.support.attention_blocks import watch_blocks
from tests.support.layouts import assert_same_with
from trainer import UserError
from trainer.tasks.classification.task import Classification

pytestmark = pytest.mark.slow

LEVELS = ["optimizer", "full"]
MODELS = [("classification", "bert"), ("causal_lm", "llama"), ("seq2seq", "t5")]
# Strong enough that a wrong decay mask or a clip by a part's own norm would show.
UPDATE = {"Optimizer_weight_decay": 0.5, "Optimizer_clip_norm": 0.05}


def sharded(level, **more):
    return {
        "Hardware_cpu_replicas": 3,
        "Hardware_sharding": level,
        "Hardware_peer_timeout_seconds": 60,
    } | more


def assert_same_sharded(layout, settings, wanted, folder):
    ours = assert_same_with(layout, settings, wanted, folder)
    assert ours.json("status.json")["sharding"] == layout["Hardware_sharding"]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(("task", "family"), MODELS)
def test_with_dropout_clipping_decay_and_accumulation(plain, tmp_path, task, family, level):
    settings, wanted = plain(task, family, **UPDATE)
    assert min(wanted.column("grad_norm")) > UPDATE["Optimizer_clip_norm"]
    assert_same_sharded(sharded(level, Training_micro_batch_size=1), settings, wanted, tmp_path)


@pytest.mark.parametrize(
    ("task", "family", "job", "layout"),
    [
        ("pretraining", "albert", {}, sharded("full")),
        ("classification", "deberta-v2", {}, sharded("full", Hardware_cpu_replicas=2)),
        ("causal_lm", "gemma3", {}, sharded("full", Hardware_cpu_replicas=2)),
        ("classification", "modernbert", {}, sharded("optimizer", Hardware_cpu_replicas=2)),
        ("tagging", "bert", {"Model_trainable_layers": 1}, sharded("full", Hardware_cpu_replicas=2)),
        ("causal_lm", "gpt2", {"Model_lora_rank": 2}, sharded("full", Hardware_xla=True)),
        ("causal_lm", "gpt2", {"Model_lora_rank": 2}, sharded("optimizer", Model_recompute=True)),
        # The last biases cancel in a softmax over positions, and AdamW would magnify their rounding errors.
        (
            "question_answering",
            "bert",
            {"Optimizer_epsilon": 1e-4},
            sharded("optimizer", Hardware_xla=True, Model_recompute=True),
        ),
        ("seq2seq", "bart", {"Generation_beams": 2}, sharded("full", Hardware_cpu_replicas=4)),
    ],
    ids=str,
)
def test_other_jobs(plain, tmp_path, task, family, job, layout):
    assert_same_sharded(layout, *plain(task, family, **job), tmp_path)


@pytest.mark.parametrize(
    ("task", "family", "job", "layout"),
    [
        ("seq2seq", "t5", UPDATE, {"Hardware_sharding": "none", "Model_recompute": True}),
        ("causal_lm", "gemma3", {}, sharded("full", Hardware_cpu_replicas=2)),
    ],
    ids=str,
)
def test_attention_in_blocks(plain, tmp_path, monkeypatch, task, family, job, layout):
    """The rows' length is not known while the step is traced."""
    settings, wanted = plain(task, family, **job)
    in_blocks = watch_blocks(monkeypatch)
    assert_same_sharded(layout, settings, wanted, tmp_path)
    assert in_blocks.called


def test_several_steps_a_call(plain, tmp_path):
    settings, wanted = plain("classification", "bert", **UPDATE)
    layout = sharded(
        "full", Hardware_static_shapes=True, Training_steps_per_call=3, Training_micro_batch_size=1
    )
    ours = jobs.run(tmp_path, settings, Training_log_every=5, **layout)
    assert ours.losses == pytest.approx([np.mean(wanted.losses)], abs=1e-5)


def steps(session, count):
    return [session.runner(each.call).read_metrics()[0] for each in session.calls([range(1, 2)] * count)]


@pytest.mark.parametrize("level", LEVELS)
def test_an_overflow_in_float16_skips_the_step_on_every_replica(zoo, level):
    settings = zoo.job(shallow=True, Hardware_precision="float16", Hardware_cpu_replicas=3)
    found = []
    for session in (jobs.session(settings, Hardware_sharding=each) for each in (level, "none")):
        session.optimizer.loss_scale.scale.assign(2.0**24)
        before = session.state()
        (first,) = steps(session, 1)
        after = session.state()
        assert first.update.skipped_in_a_row == 1 and after["loss_scale/scale"] == 2.0**23
        assert all((after[name] == before[name]).all() for name in before if name.count("."))
        found.append([each.update for each in steps(session, 12)])
    assert not found[0][-1].skipped_in_a_row
    assert [each.loss_scale for each in found[0]] == [each.loss_scale for each in found[1]]
    assert found[0][-1].grad_norm == pytest.approx(found[1][-1].grad_norm, rel=1e-2)


@pytest.mark.parametrize("level", LEVELS)
def test_with_our_kernels(zoo, level):
    settings = zoo.job("causal_lm", "llama", Training_batch_size=4, Hardware_static_shapes=True)
    (wanted,) = steps(jobs.session(settings), 1)
    session = jobs.session(settings, **sharded(level, Hardware_cpu_replicas=2))
    session.model.operations = operations = interpreted()
    (ours,) = steps(session, 1)
    assert ours.losses == pytest.approx(wanted.losses, rel=1e-5)
    assert ours.update.grad_norm == pytest.approx(wanted.update.grad_norm, rel=1e-4)
    assert {kernel for kernel, _ in operations.launcher.launched} == {
        "attention",
        "norm",
        "activation",
        "loss",
    }


def test_running_out_of_memory_on_one_replica_goes_on_with_fewer_rows(plain, tmp_path, monkeypatch, caplog):
    """The others are then waiting in a collective, in the middle of the backward pass."""
    forward = Classification.forward

    def greedy(task, model, batch, noise):
        @tf.custom_gradient
        def hungry(hidden):
            holds_the_first = tf.reduce_any((batch["examples/index"] == 0) & (batch["examples/real"] > 0))
            is_large = holds_the_first & (tf.shape(batch["tokens/ids"])[0] > 1)
            size = tf.where(is_large, tf.constant(2**50), tf.constant(1, tf.int64))
            return hidden, lambda upstream: upstream * tf.reduce_min(tf.fill([size], 1.0))

        return hungry(forward(task, model, batch, noise))

    settings, wanted = plain("classification", "bert", **UPDATE)
    monkeypatch.setattr(Classification, "forward", greedy)
    assert_same_sharded(sharded("full", Data_pack=False), settings, wanted, tmp_path)
    assert "ran out of memory" in caplog.text


def test_a_large_sharded_export_is_split_and_generates_the_same_sharded(plain, zoo, tmp_path, monkeypatch):
    settings, wanted = plain("causal_lm", "llama", **UPDATE)
    monkeypatch.setattr("trainer.hub.files.shards.FILE_BYTES", 6000)
    split = jobs.run(tmp_path / "split", settings, **sharded("full"))
    files = list((tmp_path / "split/model").glob("*.safetensors"))
    assert len(files) > 2
    assert {file.name for file in files} == {
        *split.json("model/model.safetensors.index.json")["weight_map"].values()
    }
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(split.model, output_loading_info=True)
    assert not any(loading.values())
    for name, weight in wanted.weights.items():
        np.testing.assert_allclose(model.state_dict()[name], weight, atol=1e-4, rtol=0)

    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": "w1 w7 " * n}) + "\n" for n in (1, 4, 2, 9)))
    predict = settings | {"Model_name": split.model, "Data_predict": str(prompts)}
    ours = jobs.run(tmp_path / "ours", predict, "predict", **sharded("full"))
    assert ours.json("status.json")["sharding"] == "full"
    assert ours.predictions == jobs.run(tmp_path / "one", predict, "predict").predictions


def test_a_loop_in_the_head_under_xla(zoo, tmp_path, monkeypatch):
    """Its gradient keeps lists of tensors, as an LSTM's does."""
    forward = Classification.forward

    def with_a_loop(task, model, batch, noise):
        start = (0, forward(task, model, batch, noise))
        return tf.while_loop(
            lambda turn, _: turn < 2, lambda turn, x: (turn + 1, x + tf.tanh(x)), start, maximum_iterations=2
        )[1]

    monkeypatch.setattr(Classification, "forward", with_a_loop)
    settings = zoo.job(shallow=True, Hardware_static_shapes=True)
    ours = jobs.run(
        tmp_path / "full", settings, **sharded("full", Hardware_cpu_replicas=2, Hardware_xla=True)
    )
    jobs.assert_same_run(ours, jobs.run(tmp_path / "one", settings))


def test_a_gradient_penalty_is_refused_under_full(zoo, tmp_path, monkeypatch):
    def with_a_penalty(task, model, batch, noise):
        with tf.GradientTape() as tape:
            weight = model.body.token_embeddings.weight.values()
            tape.watch(weight)
            total = tf.reduce_sum(model(batch=batch, noise=noise))
        return tf.nn.l2_loss(tape.gradient(total, weight))

    monkeypatch.setattr(Classification, "forward", with_a_penalty)
    with pytest.raises(UserError, match="holds a gradient of the model"):
        jobs.run(tmp_path, zoo.job(shallow=True), **sharded("full"))
