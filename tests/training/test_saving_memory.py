"""Recomputation, frozen layers, LoRA and Adafactor; resuming under each; running out of memory."""

import logging

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import torch
import transformers

import trainer
from tests.models.test_parity import our_logits
from tests.support import jobs, reference
from trainer.engine.runner import StepRunner


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task"),
    [
        *((family, "classification") for family in ("bert", "distilbert", "roberta", "albert")),
        *((family, "causal_lm") for family in ("gpt2", "llama")),
        *((family, "seq2seq") for family in ("t5", "bart", "bert2bert")),
    ],
)
def test_recomputation_gives_the_same_gradients_with_heavy_dropout(zoo, family, task):
    session = jobs.session(zoo.job(task, family, Model_dropout=0.5))
    (batch,) = jobs.micro_batches(session, session.loader.load_batch(1))
    kept, _ = jobs.gradients(session, batch)
    session.model.recompute = True
    recomputed, _ = jobs.gradients(session, batch)
    for path, gradient in kept.items():
        np.testing.assert_allclose(recomputed[path], gradient, atol=1e-6, err_msg=path)


def stored(folder):
    return safetensors.numpy.load_file(f"{folder}/model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "trained"), [(0, ("pooler", "classifier")), (1, ("pooler", "classifier", "layer.1."))]
)
def test_frozen_weights_are_unchanged_to_the_bit_and_have_no_moments(zoo, tmp_path, layers, trained):
    settings = zoo.job(Model_trainable_layers=layers, Hardware_precision="bfloat16", Model_recompute=True)
    output, before = jobs.run(tmp_path, settings), stored(settings["Model_name"])
    changed = {name for name, weight in output.weights.items() if not np.array_equal(weight, before[name])}
    assert changed == {name for name in before if any(part in name for part in trained)}
    assert sum(name.startswith("mean/") for name in output.checkpoints().latest().arrays) == len(changed)


def test_a_head_with_a_hidden_layer_loads_here_and_says_that_pytorch_gets_the_body(zoo, tmp_path, caplog):
    settings = zoo.job(Model_trainable_layers=0, Data_eval=zoo.data(rows=7))
    output = jobs.run(tmp_path / "run", settings, Model_head_hidden_size=12)
    assert (
        "No Hugging Face class" in caplog.text
        and "No Hugging Face class" in (tmp_path / "run/model/README.md").read_text()
    )
    again = jobs.run(tmp_path / "eval", settings, "eval", Model_name=output.model)
    assert again.json("eval.json")["loss"] == pytest.approx(output.json("eval.json")["loss"], abs=1e-6)
    assert isinstance(reference.load(output.model, "features"), transformers.BertModel)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task"), [("bert", "classification"), ("gpt2", "causal_lm"), ("flan-t5", "seq2seq")]
)
def test_a_lora_export_gives_the_adapted_models_logits_in_pytorch(zoo, tmp_path, family, task):
    settings = zoo.job(task, family, Model_lora_rank=2, Model_lora_alpha=6, Optimizer_learning_rate=0.02)
    output, session = jobs.run(tmp_path, settings), jobs.session(settings)
    assert all(
        ".lora_" in each.path or each.path.startswith("heads.labels") for each in session.model.trained
    )
    feed = session.loader.load_batch(1)
    (batch,) = jobs.micro_batches(session, feed)
    base = our_logits(session, feed, batch.examples)
    session.restore(output.checkpoints().latest().arrays)
    theirs, _ = reference.step_loss(reference.load(output.model, task), task, feed.placement.examples)
    np.testing.assert_allclose(
        our_logits(session, feed, batch.examples), torch.cat(theirs).detach(), atol=2e-5
    )
    assert np.abs(our_logits(session, feed, batch.examples) - base).max() > 0.01


@pytest.mark.slow
def test_lora_holds_its_base_in_half_precision_and_merges_into_the_float32_original(zoo, tmp_path):
    settings = zoo.job(Model_lora_rank=2, Hardware_precision="bfloat16")
    query = "body.blocks.0.attention.query."
    assert jobs.session(settings).model.parameters[query + "weight"].dtype == tf.bfloat16
    output, before = jobs.run(tmp_path, settings), stored(settings["Model_name"])
    arrays, name = output.checkpoints().latest().arrays, "bert.encoder.layer.0.attention.self.query.weight"
    change = arrays[f"weights/{query}lora_b"] @ arrays[f"weights/{query}lora_a"]
    np.testing.assert_array_equal(output.weights[name], before[name] + change)
    name = "bert.embeddings.word_embeddings.weight"
    np.testing.assert_array_equal(output.weights[name], before[name])


def failing(monkeypatch, fails, error):
    """Makes the step raise, after its work, whenever `fails(step function, call number, arrays)`."""
    original, calls = StepRunner.__call__, []

    def call(self, prepared, requests):
        calls.append(None)
        figures = original(self, prepared, requests)
        if fails(self, len(calls), prepared.steps[0].examples):
            raise error
        return figures

    monkeypatch.setattr(StepRunner, "__call__", call)


@pytest.mark.slow
@pytest.mark.parametrize(
    "saver",
    [
        {"Model_recompute": True},
        {"Model_trainable_layers": 1},
        {"Model_lora_rank": 2},
        {"Optimizer_name": "adafactor"},
    ],
    ids=str,
)
def test_a_run_resumes_exactly_under(zoo, tmp_path, monkeypatch, saver):
    settings = zoo.job(shallow=True, Checkpoints_every_steps=2, **saver)
    unbroken = jobs.run(tmp_path / "unbroken", settings)
    failing(monkeypatch, lambda step, call, arrays: call == 4, RuntimeError("lost"))
    with pytest.raises(RuntimeError, match="lost"):
        jobs.run(tmp_path / "broken", settings)
    resumed = jobs.run(tmp_path / "broken", settings)
    assert resumed.json("status.json")["resumed_from"] == 2
    jobs.assert_same_run(resumed, unbroken, tolerance=1e-6)


OUT_OF_MEMORY = tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")


@pytest.mark.slow
@pytest.mark.parametrize("first_failure", [1, 4])
def test_after_running_out_of_memory_the_run_goes_on_smaller_with_nothing_lost(
    zoo, tmp_path, monkeypatch, caplog, first_failure
):
    settings = zoo.job(shallow=True, Checkpoints_every_steps=2, Data_pack=False)
    unbroken = jobs.run(tmp_path / "unbroken", settings)
    failing(
        monkeypatch,
        lambda step, call, arrays: call >= first_failure and arrays["tokens/ids"].shape[2] > 4,
        OUT_OF_MEMORY,
    )
    with caplog.at_level(logging.WARNING):
        retried = jobs.run(tmp_path / "retried", settings)
    assert "at most 4 rows" in caplog.text and retried.json("status.json")["micro_batch_size"] == 4
    jobs.assert_same_run(retried, unbroken)


@pytest.mark.slow
def test_if_even_one_recomputed_row_runs_out_the_message_names_remedies(zoo, tmp_path, monkeypatch):
    failing(monkeypatch, lambda *_: True, OUT_OF_MEMORY)
    with pytest.raises(
        trainer.UserError, match="ran out of memory. One row .* needs about .*Model.lora_rank"
    ):
        jobs.run(tmp_path, zoo.job(Training_micro_batch_size=1, Model_trainable_layers=1))
    assert jobs.Output(tmp_path).json("status.json")["recompute"] is True
