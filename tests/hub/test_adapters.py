"""Adapters, to and from PEFT."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

from tests.hub.test_hub import hub  # noqa: F401
from tests.hub.test_loading import assert_same, loaded
from tests.models.test_parity import our_logits
from tests.support import jobs, reference
from tests.support import zoo as tiny
from tests.support.mock_hub import MODEL
from trainer import UserError
from trainer.jobs.job import Job

TASK_TYPES = {"classification": "SEQ_CLS", "causal_lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
LORA = {"Model_lora_rank": 2, "Model_lora_alpha": 6, "Training_steps": 3, "Optimizer_learning_rate": 0.03}


def logits_of(model, task, examples):
    return torch.cat(reference.step_loss(model.eval(), task, examples)[0]).detach()


def by_peft(folder, base, task, **options):
    """An adapter whose every weight counts."""
    torch.manual_seed(1)
    labels = {"num_labels": 3} if task == "classification" else {}
    model = tiny.CLASSES[task].from_pretrained(base, **labels)
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type=TASK_TYPES[task], r=2, lora_alpha=5, **options)
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.2 * weight.requires_grad)
    model.save_pretrained(folder)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stored", "task", "more"),
    [
        ("gpt2", "causal_lm", "causal_lm", {}),
        ("llama", "causal_lm", "causal_lm", {"Model_lora_targets": ["q_proj", "v_proj"]}),
        ("bert", "masked_lm", "classification", {}),
        ("bert", "masked_lm", "masked_lm", {"Model_trainable_layers": 1}),
        ("modernbert", "masked_lm", "tagging", {"Model_lora_targets": r".*\.[02]\.attn\.Wqkv"}),
        ("deberta-v3", "masked_lm", "classification", {}),
        ("roberta", "masked_lm", "classification", {"Hardware_cpu_replicas": 2, "Hardware_sharding": "full"}),
        ("t5", "seq2seq", "seq2seq", {"Model_lora_targets": "all-linear", "Model_lora_dropout": 0.1}),
    ],
    ids=str,
)
def test_peft_and_we_load_our_adapter_and_get_the_merged_export(zoo, tmp_path, family, stored, task, more):
    base = zoo.model(family, stored)
    settings = zoo.job(task, family, Model_name=base, **LORA | more)
    output = jobs.run(tmp_path, settings)
    examples = jobs.session(settings).loader.examples(1)
    merged = logits_of(reference.load(output.model, task), task, examples)

    labels = {"num_labels": 3} if task in tiny.LABELS else {}
    torch.manual_seed(0)  # The base has no head, so transformers draws one.
    model = tiny.CLASSES[task].from_pretrained(base, **labels)
    assert (logits_of(model, task, examples) - merged).abs().max() > 0.01
    model = peft.PeftModel.from_pretrained(model, output.path("adapter"))
    torch.testing.assert_close(logits_of(model, task, examples), merged, atol=2e-5, rtol=0)
    adapted = [name for name, _ in model.named_parameters() if "lora_B" in name]
    assert len(adapted) == sum(
        name.startswith("weights/") and "lora_b" in name for name in output.checkpoints().latest().arrays
    )

    wanted = loaded(output.model, task)
    for path, weight in loaded(base, task, Model_adapter=output.path("adapter")).items():
        np.testing.assert_allclose(weight, wanted[path], atol=1e-6, err_msg=path)
    assert_same(loaded(output.model, task, Model_adapter=output.path("adapter")), wanted)  # never twice


@pytest.mark.parametrize(
    ("family", "stored", "task", "options"),
    [
        ("gpt2", "causal_lm", "causal_lm", {"fan_in_fan_out": True}),
        ("llama", "causal_lm", "causal_lm", {"use_rslora": True, "layers_to_transform": [1]}),
        ("llama3", "causal_lm", "causal_lm", {"target_modules": ["o_proj", "lm_head"]}),
        ("llama", "causal_lm", "causal_lm", {"modules_to_save": ["lm_head"]}),
        ("bert", "pretraining", "classification", {"target_modules": "all-linear"}),
    ],
    ids=str,
)
def test_we_load_pefts_adapter_and_get_its_logits(zoo, tmp_path, family, stored, task, options):
    base = zoo.model(family, stored)
    theirs = by_peft(tmp_path / "adapter", base, task, **options)
    records = [record | {"label": number % 3} for number, record in enumerate(zoo.records(task))]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", records) if task in tiny.LABELS else zoo.data(task)
    settings = zoo.job(
        task, family, Model_name=base, Model_adapter=str(tmp_path / "adapter"), Data_train=data
    )
    session = jobs.session(settings)
    feed = session.loader.load_batch(1)
    (batch,) = jobs.micro_batches(session, feed)
    wanted = logits_of(theirs, task, feed.placement.examples)
    np.testing.assert_allclose(our_logits(session, feed, batch.examples), wanted, atol=2e-5)

    session.job = Job(jobs.config(settings), None)  # as for scoring, with the adapter merged
    session.model = jobs.loaded_model(session.job)
    np.testing.assert_allclose(our_logits(session, feed, batch.examples), wanted, atol=2e-5)


@pytest.mark.slow
def test_training_goes_on_from_an_adapter_on_the_hub_as_in_peft(zoo, hub, tmp_path):  # noqa: F811
    base = zoo.model("llama", "causal_lm")
    theirs = by_peft(tmp_path / "adapter", base, "causal_lm").eval()
    hub.push(tmp_path / "adapter")
    settings = zoo.job(
        "causal_lm", "llama", Model_adapter=MODEL, Training_steps=3, Optimizer_weight_decay=0.0
    )
    settings |= {"Optimizer_schedule": "constant", "Optimizer_warmup": 0.0, "Optimizer_clip_norm": None}
    ours = jobs.run(tmp_path / "run", settings)
    loader = jobs.session(settings).loader
    stepper = torch.optim.AdamW(theirs.parameters(), lr=3e-3, weight_decay=0.0)
    for step, found in enumerate(ours.losses, 1):
        _, loss = reference.step_loss(theirs, "causal_lm", loader.examples(step))
        assert found == pytest.approx(loss.item(), abs=1e-4)
        loss.backward(), stepper.step(), stepper.zero_grad()
    written = ours.json("adapter/adapter_config.json")
    assert (written["r"], written["lora_alpha"], written["target_modules"]) == (2, 5, ["q_proj", "v_proj"])
    # The gin file that trained it still names the first adapter.
    assert_same(loaded(ours.model, "causal_lm", Model_adapter=MODEL), loaded(ours.model, "causal_lm"))
    with pytest.raises(UserError, match="merged into it already"):
        jobs.session(settings, Model_name=ours.model)

    Path(ours.path("adapter/adapter_model.safetensors")).write_bytes(b"")
    jobs.run(tmp_path / "run", settings)
    again = peft.PeftModel.from_pretrained(reference.load(base, "causal_lm"), ours.path("adapter"))
    examples = loader.examples(1)
    torch.testing.assert_close(
        *(logits_of(each, "causal_lm", examples) for each in (again, theirs)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, r"use_dora=True \(DoRA\)"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "its own model.embed_tokens.lora_embedding"),
        ({"modules_to_save": ["input_layernorm"]}, "its own model.layers.0.input_layernorm"),
    ],
    ids=str,
)
def test_variants_that_we_lack_are_refused_by_name(zoo, tmp_path, options, message):
    base = zoo.model("llama", "causal_lm")
    by_peft(tmp_path, base, "causal_lm", **options)
    with pytest.raises(UserError, match=message):
        loaded(base, "causal_lm", Model_adapter=str(tmp_path))


def test_an_adapter_that_does_not_fit_or_cannot_be_read(zoo, tmp_path):
    base = zoo.model("llama", "causal_lm")
    by_peft(tmp_path, base, "causal_lm")
    adapter = {"Model_adapter": str(tmp_path)}
    for other, message in [
        (
            zoo.model("llama", "causal_lm", hidden_size=32),
            r"does not fit .* shape \[2, 16\], where \[2, 32\]",
        ),
        (zoo.model("llama", "causal_lm", shallow=True), "does not fit .* adapts model.layers.1"),
        (zoo.model("gpt2", "causal_lm"), "adapts none of that model's projections"),
        (tmp_path, "It is an adapter: set Model.adapter"),
    ]:
        with pytest.raises(UserError, match=message):
            loaded(other, "causal_lm", **adapter)
    with pytest.raises(UserError, match="Model.lora_rank is 4, but"):
        jobs.session(zoo.job("causal_lm", "llama", Model_lora_rank=4, **adapter))
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(UserError, match="Pickled weights"):
        loaded(base, "causal_lm", **adapter)


def test_targets_that_name_nothing_are_refused_with_the_names(zoo):
    settings = zoo.job("causal_lm", "llama", Model_lora_targets=["q_proj", "query"])
    with pytest.raises(UserError, match="'query', which names none.*self_attn.q_proj.*mlp.down_proj"):
        jobs.session(settings, Model_lora_rank=2)
    with pytest.raises(UserError, match="Set Model.lora_rank"):
        jobs.session(settings)


def test_someone_elses_adapter_folder_stops_only_a_lora_run(zoo, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    settings = zoo.job(shallow=True, Training_steps=1, Model_trainable_layers=0)
    with pytest.raises(UserError, match="did not write.*adapter/"):
        jobs.run(tmp_path, settings, Model_lora_rank=2)
    jobs.run(tmp_path, settings)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text()) == {}
