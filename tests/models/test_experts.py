"""Mixtures of experts: the balance loss, every layout, LoRA and 4-bit bases."""

import bitsandbytes
import numpy as np
import peft
import pytest
import safetensors.torch
import tensorflow as tf
import torch

from tests.hub.test_adapters import LORA, by_peft, logits_of
from tests.hub.test_loading import loaded
from tests.hub.test_qlora import NF4, in_4_bits, stored_in_4_bits
from tests.support import jobs, layouts, reference
from trainer import UserError
from trainer.jobs.job import Job
from trainer.layers.moe.groups import Groups, TiledGroups

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


@pytest.mark.parametrize("kind", [Groups, TiledGroups])
@pytest.mark.parametrize("shares", [[1, 1, 1, 1], [1, 0, 0, 0], [0, 1, 0, 30]], ids=str)
def test_no_token_is_dropped_however_uneven_the_load(kind, shares):
    rng = np.random.default_rng(0)
    experts = rng.choice(4, 50, p=np.divide(shares, sum(shares)))
    values, weights = (rng.normal(size=size).astype(np.float32) for size in ((50, 3), (4, 5, 3)))
    groups = kind(tf.constant(experts, tf.int32), 4)
    products = groups.matmul(tf.gather(values, groups.assignments), tf.constant(weights))
    wanted = np.einsum("ti,toi->to", values, weights[experts])
    np.testing.assert_allclose(tf.gather(products, groups.rows), wanted, atol=1e-5)
    assert len(products) <= 2 * 50 + 4 * 8


def as_one_batch(model, examples):
    """transformers' own loss for the whole step, with padding."""
    rows = [{name: torch.tensor(each).long() for name, each in row.items()} for row in examples.one_by_one()]
    ids, learnt, mask = (
        torch.nn.utils.rnn.pad_sequence(column, batch_first=True)
        for column in zip(
            *((row["tokens/ids"], row["tokens/learnt"], torch.ones_like(row["tokens/ids"])) for row in rows),
            strict=True,
        )
    )
    return model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(learnt == 0, -100))


@pytest.fixture(scope="module")
def balanced(zoo, tmp_path_factory):
    base = zoo.model("qwen3.5-moe", "causal_lm", **BALANCED)
    settings = zoo.job("causal_lm", Model_name=base, Data_eval=zoo.data("causal_lm"), Training_eval_every=9)
    settings |= reference.THREE_STEPS
    return settings, jobs.run(tmp_path_factory.mktemp("balanced"), settings, Data_pack=False)


@pytest.mark.slow
def test_three_steps_with_the_balance_loss_equal_transformers_and_evaluation_leaves_it_out(balanced):
    settings, ours = balanced
    session = jobs.session(settings)
    model = reference.load(settings["Model_name"], "causal_lm")
    outputs = []

    def loss_of(_):
        outputs.append(as_one_batch(model, session.loader.examples(len(outputs) + 1)))
        return outputs[-1].loss

    losses = reference.three_steps(model, loss_of, 21)
    np.testing.assert_allclose(ours.losses, losses, atol=2e-5, rtol=1e-5)
    np.testing.assert_allclose(
        ours.column("balance_loss"), [each.aux_loss.item() for each in outputs], atol=2e-5
    )
    exported = reference.load(ours.model, "causal_lm")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=5e-5, rtol=0)
    whole = as_one_batch(exported, session.train.examples.take(np.arange(21)))
    assert ours.json("eval.json")["loss"] == pytest.approx(
        (whole.loss - 0.5 * whole.aux_loss).item(), abs=2e-5
    )
    assert 0 <= ours.column("expert_load_min")[0] < 1 < ours.column("expert_load_max")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"Hardware_cpu_replicas": 3, "Hardware_sharding": "full", "Training_micro_batch_size": 1},
        {
            "Hardware_cpu_replicas": 2,
            "Hardware_xla": True,
            "Hardware_static_shapes": True,
            "Model_recompute": True,
        },
    ],
    ids=str,
)
def test_every_layout_gives_the_same_balance_loss(balanced, tmp_path, layout):
    ours = layouts.assert_same_with(layout, *balanced, tmp_path)
    for name in ("balance_loss", "expert_load_max"):
        np.testing.assert_allclose(ours.column(name), balanced[1].column(name), atol=1e-4)


@pytest.mark.slow
def test_training_goes_on_from_pefts_adapter_on_the_experts_and_gives_one_back(zoo, tmp_path):
    base = zoo.model("mixtral", "causal_lm")
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    theirs = by_peft(
        tmp_path / "start", base, "causal_lm", target_modules=["q_proj"], target_parameters=experts
    )
    settings = zoo.job("causal_lm", "mixtral", Model_adapter=str(tmp_path / "start"), **reference.THREE_STEPS)
    ours = jobs.run(tmp_path / "run", settings)
    loader = jobs.session(settings).loader
    steps = map(loader.examples, (1, 2, 3))
    losses = reference.three_steps(
        theirs.eval(), lambda _: reference.step_loss(theirs, "causal_lm", next(steps))[1], 21
    )
    np.testing.assert_allclose(ours.losses, losses, atol=2e-5, rtol=1e-5)
    wanted = logits_of(theirs, "causal_lm", loader.examples(1))
    adapted = peft.PeftModel.from_pretrained(reference.load(base, "causal_lm"), ours.path("adapter"))
    for model in (adapted, reference.load(ours.model, "causal_lm")):
        torch.testing.assert_close(
            logits_of(model, "causal_lm", loader.examples(1)), wanted, atol=1e-4, rtol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5-moe"])
def test_a_new_adapter_reaches_the_experts_and_loads_in_peft(zoo, tmp_path, family):
    settings = zoo.job("causal_lm", family, **LORA)
    ours = jobs.run(tmp_path, settings)
    examples = jobs.session(settings).loader.examples(1)
    base = reference.load(settings["Model_name"], "causal_lm")
    exported = reference.load(ours.model, "causal_lm")
    for name in ("gate_up_proj", "down_proj"):
        before, after = (getattr(each.model.layers[1].mlp.experts, name) for each in (base, exported))
        assert (after - before).abs().max() > 1e-3
    adapted = peft.PeftModel.from_pretrained(base, ours.path("adapter"))
    torch.testing.assert_close(
        *(logits_of(each, "causal_lm", examples) for each in (adapted, exported)), atol=2e-5, rtol=0
    )
    wanted = loaded(ours.model, "causal_lm")
    for path, weight in loaded(
        settings["Model_name"], "causal_lm", Model_adapter=ours.path("adapter")
    ).items():
        np.testing.assert_allclose(weight, wanted[path], atol=1e-6, err_msg=path)


@pytest.mark.slow
def test_the_experts_are_held_in_bitsandbytes_4_bits_and_the_export_scores_what_training_did(zoo, tmp_path):
    settings = zoo.job(
        "causal_lm", "mixtral", Model_quantization="nf4", Data_eval=zoo.data("causal_lm"), **LORA
    )
    session = jobs.session(settings)
    assert session.model.parameters["body.blocks.0.feed_forward.experts.down.weight"].packed
    model = reference.load(settings["Model_name"], "causal_lm")
    for name, weight in model.named_parameters():
        if "_proj" in name:
            packed = bitsandbytes.functional.quantize_4bit(
                weight.data, quant_type="nf4", compress_statistics=True
            )
            weight.data = bitsandbytes.functional.dequantize_4bit(*packed)
    ours = jobs.run(
        tmp_path, settings, Training_eval_every=9, Hardware_cpu_replicas=2, Hardware_sharding="full"
    )
    _, first = reference.step_loss(model, "causal_lm", session.loader.examples(1))
    assert ours.losses[0] == pytest.approx(first.item(), abs=1e-3)  # Two quantisers round a few scales apart.
    exported = reference.load(ours.model, "causal_lm")
    _, loss = reference.step_loss(exported, "causal_lm", session.train.examples.take(np.arange(21)))
    assert ours.json("eval.json")["loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"router_jitter_noise": 0.1}, {}, "router_jitter_noise"),
        ({}, {"Model_lora_rank": 2, "Model_lora_dropout": 0.1}, "Model.lora_dropout"),
    ],
)
def test_what_cannot_be_followed_is_refused(zoo, changes, settings, message):
    with pytest.raises(UserError, match=message):
        jobs.session(
            zoo.job("causal_lm", Model_name=zoo.model("mixtral", "causal_lm", **changes), **settings)
        )


def test_an_adapter_on_the_router_is_not_trained_further(zoo, tmp_path):
    by_peft(tmp_path, zoo.model("mixtral", "causal_lm"), "causal_lm", target_modules="all-linear")
    with pytest.raises(UserError, match="mlp.gate, which cannot train here"):
        Job(jobs.config(zoo.job("causal_lm", "mixtral", Model_adapter=str(tmp_path))), "train")


def test_the_usual_targets_reach_both_matrices_of_the_experts(zoo):
    settings = zoo.job(
        "causal_lm", "qwen3-moe", Model_lora_targets=["gate_proj", "up_proj", "down_proj"], **LORA
    )
    targets = Job(jobs.config(settings), "train").lora.targets
    assert {path.partition("feed_forward.")[2] for path in targets} == {
        "gate.",
        "up.",
        "down.",
        "experts.gate_up.",
        "experts.down.",
    }


@pytest.mark.parametrize("scheme", [None, "nf4"])
def test_a_4_bit_checkpoints_unquantised_experts_are_rounded_only_on_request(zoo, tmp_path, scheme):
    base = stored_in_4_bits(tmp_path, zoo, "mixtral", **NF4)
    config = jobs.config(zoo.job("causal_lm", "mixtral", Model_name=base, Model_quantization=scheme, **LORA))
    loaded_paths, planned = (Job(config, "train", each).source.quantization.paths for each in (True, False))
    assert loaded_paths == planned and any("experts" in path for path in planned) == bool(scheme)


@pytest.mark.slow
def test_a_mixture_that_is_stored_in_fp4_gives_transformers_loss(zoo, tmp_path):
    base = stored_in_4_bits(tmp_path / "base", zoo, "qwen3-moe", bnb_4bit_quant_type="fp4")
    settings = zoo.job("causal_lm", "qwen3-moe", Model_name=base, **LORA)
    examples = jobs.session(settings).loader.examples(1)
    _, wanted = reference.step_loss(in_4_bits(base, "causal_lm"), "causal_lm", examples)
    assert jobs.run(tmp_path / "run", settings).losses[0] == pytest.approx(wanted.item(), abs=1e-5)


def test_experts_that_are_stored_in_4_bits_stay_in_4_bits(zoo, tmp_path):
    base = stored_in_4_bits(tmp_path, zoo, "mixtral", **NF4)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name], state = bitsandbytes.functional.quantize_4bit(
            tensors[name], quant_type="nf4", compress_statistics=True
        )
        tensors |= {f"{name}.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    job = Job(jobs.config(zoo.job("causal_lm", "mixtral", Model_name=base, **LORA)), "train")
    assert any("experts" in path for path in job.source.quantization.paths)
