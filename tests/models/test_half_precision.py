"""float16 and bfloat16 follow float32, and the ways in which they have failed elsewhere do not occur."""

import numpy as np
import pytest
import safetensors.torch
import tensorflow as tf
import torch
from tensorflow.compiler.xla.service import hlo_pb2

from tests.support import jobs
from tests.support import zoo as tiny
from trainer.layers import vocabulary_loss
from trainer.layers.linear import with_bias
from trainer.layers.norm import Norm
from trainer.layers.parameters import Scope, bind_parameters
from trainer.layers.spec import NormSpec

TOLERANCES = {"float16": 0.01, "bfloat16": 0.05}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("bert", "classification"),
        ("distilbert", "question_answering"),
        ("roberta", "tagging"),
        ("xlm-roberta", "masked_lm"),
        ("albert", "pretraining"),
        *((family, "causal_lm") for family in ("gpt2", "llama")),
        *((family, "seq2seq") for family in ("t5", "flan-t5", "bart", "bert2bert")),
    ],
)
def test_every_family_trains_evaluates_and_generates_like_float32(zoo, tmp_path, family, task):
    settings = zoo.job(
        task, family, shallow=True, Data_eval=zoo.data(task, 5), Training_eval_every=9, Training_steps=4
    )
    full = jobs.run(tmp_path / "float32", settings)
    for precision, tolerance in TOLERANCES.items():
        half = jobs.run(tmp_path / precision, settings, Hardware_precision=precision)
        assert half.json("status.json")["precision"] == precision
        assert None not in half.column("grad_norm")
        np.testing.assert_allclose(half.losses, full.losses, rtol=tolerance)
        assert half.json("eval.json")["loss"] == pytest.approx(full.json("eval.json")["loss"], rel=tolerance)
        assert half.losses != full.losses
        arrays = half.checkpoints().latest().arrays
        assert {array.dtype.name for name, array in arrays.items() if name != "applied"} == {"float32"}


@pytest.mark.slow
def test_a_full_vocabulary_gpt2_learns_in_float16(zoo, tmp_path):
    settings = zoo.job("causal_lm", Model_name=zoo.model("gpt2", "causal_lm", vocab_size=50257), rows=4)
    settings |= {"Hardware_precision": "float16", "Hardware_xla": True, "Optimizer_learning_rate": 0.03}
    losses = jobs.run(tmp_path, settings, Training_steps=40).losses
    assert losses[0] > 10 and losses[-1] < 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_vocabulary_loss_keeps_large_labels_and_long_sums(dtype):
    rng, count, vocabulary = np.random.default_rng(0), 10_000, 2500
    hidden, table = (rng.normal(size=size).astype(np.float32) for size in ((count, 8), (vocabulary, 8)))
    hidden = tf.cast(hidden, dtype)
    labels = np.resize([257, 2049, vocabulary - 1], count).astype(np.int32)
    labels[-1500:] = -1
    ours = [hidden, tf.constant(table), tf.constant(table[:, 0])]
    theirs = [torch.tensor(tf.cast(each, tf.float32).numpy(), requires_grad=True) for each in ours]
    wanted = torch.nn.functional.cross_entropy(
        theirs[0] @ theirs[1].T + theirs[2], torch.tensor(labels).long(), ignore_index=-1, reduction="sum"
    )
    (wanted * 0.5).backward()
    with tf.GradientTape() as tape:
        tape.watch(ours)
        loss = vocabulary_loss.summed_loss(
            vocabulary_loss.Scoring(*ours), tf.constant(labels), tf.constant(0.25)
        )
        scaled = loss * 0.5
    tolerance = TOLERANCES.get(dtype, 1e-5)
    assert loss.dtype == tf.float32 and wanted.item() > 65_504
    assert float(loss) == pytest.approx(wanted.item(), rel=tolerance / 5)
    for gradient, twin in zip(tape.gradient(scaled, ours), theirs, strict=True):
        assert (
            np.linalg.norm(tf.cast(gradient, tf.float32) - twin.grad.numpy())
            < tolerance * twin.grad.norm().item()
        )


def test_the_causal_loss_never_holds_all_its_logits(zoo):
    settings = zoo.job(
        "causal_lm", Model_name=zoo.model("gpt2", "causal_lm", vocab_size=50257), Hardware_xla=True
    )
    settings |= {
        "Data_train": zoo.data("text", 1200),
        "Training_batch_size": 512,
        "Training_micro_batch_size": 512,
    }
    session = jobs.session(settings)
    function = tf.function(lambda batch: jobs.gradients(session, batch), jit_compile=True, autograph=False)
    (batch,) = jobs.micro_batches(session, session.loader.load_batch(1))
    assert batch.examples["tokens/ids"].shape == (512, 32)
    compiled = function.experimental_get_compiler_ir(batch)(stage="optimized_hlo_proto_serialized")
    total = sum(
        each.size for each in hlo_pb2.HloProto.FromString(compiled).buffer_assignment.buffer_allocations
    )
    all_logits = 512 * 32 * 50257 * 4
    assert all_logits / 20 < total < all_logits / 4


@pytest.mark.slow
def test_rows_of_padding_and_constant_vectors_stay_finite_in_float16(zoo, tmp_path):
    norm = Norm(Scope("float16"), 16, NormSpec(1e-12))
    with bind_parameters({norm.weight: tf.ones(16), norm.bias: tf.zeros(16)}):
        np.testing.assert_array_equal(norm(tf.fill([2, 16], tf.constant(300, tf.float16))), 0)
    settings = zoo.job(
        "seq2seq", rows=3, Data_pack=False, Hardware_static_shapes=True, Training_micro_batch_size=2
    )
    half, full = (
        jobs.run(tmp_path / each, settings, Hardware_precision=each) for each in ("float16", "float32")
    )
    np.testing.assert_allclose(half.column("grad_norm"), full.column("grad_norm"), rtol=0.02)


def rescaled(source, folder, change):
    tiny.tokenizer("t5" if "t5" in source.rpartition("/")[2] else "bert").save_pretrained(folder)
    (folder / "config.json").write_text(jobs.Path(source, "config.json").read_text())
    weights = safetensors.torch.load_file(f"{source}/model.safetensors")
    safetensors.torch.save_file(
        {name: change(name, each) for name, each in weights.items()}, folder / "model.safetensors"
    )
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "flan-t5"])
def test_t5_survives_feed_forward_outputs_beyond_float16(zoo, tmp_path, family):
    large = rescaled(
        zoo.model(family, "seq2seq"), tmp_path, lambda name, each: each * 1e5 if ".wo." in name else each
    )
    settings = zoo.job("seq2seq", Model_name=large, Data_eval=zoo.data("seq2seq", 5))
    half, full = (
        jobs.run(tmp_path / each, settings, "eval", Hardware_precision=each)
        for each in ("float16", "float32")
    )
    assert half.json("eval.json")["loss"] == pytest.approx(full.json("eval.json")["loss"], rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_checkpoint_stored_in_half_precision_gets_float32_masters(zoo, tmp_path, dtype):
    session = jobs.session(
        zoo.job(Model_name=rescaled(zoo.model(), tmp_path, lambda _, each: each.to(dtype)))
    )
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")["classifier.weight"]
    assert {variable.dtype for name, variable in session.optimizer.state.items() if name != "applied"} == {
        tf.float32
    }
    np.testing.assert_array_equal(session.state()["weights/heads.labels.output.weight"], stored.float())


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_a_bias_gradient_over_many_tokens_is_summed_in_float32(dtype, xla):
    def gradient(values, bias):
        with tf.GradientTape() as tape:
            tape.watch(bias)
            total = tf.reduce_sum(tf.cast(with_bias(values, bias), tf.float32))
        return tape.gradient(total, bias)

    found = tf.function(gradient, jit_compile=xla)(tf.zeros([8192, 768], dtype), tf.zeros([768]))
    np.testing.assert_array_equal(found, 8192)
