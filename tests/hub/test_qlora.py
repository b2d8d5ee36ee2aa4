"""QLoRA against PEFT on a base that bitsandbytes holds in 4 bits."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.numpy
import tensorflow as tf
import torch
import transformers

from tests.hub.test_adapters import LORA
from tests.models.test_parity import our_logits
from tests.support import jobs, layouts, reference
from tests.support import zoo as tiny
from trainer import UserError
from trainer.jobs.job import Job

QLORA = LORA | {"Model_quantization": "nf4"}
NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def in_4_bits(base, task="causal_lm", **options):
    """bitsandbytes' training mode, since on some CPUs its evaluation mode computes in bfloat16."""
    settings = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **options)}
    model = tiny.CLASSES[task].from_pretrained(base, device_map="cpu", **(settings if options else {}))
    for module in model.modules():
        module.training = type(module).__name__ == "Linear4bit"
    return model


def stored_in_4_bits(folder, zoo, family="llama", task="causal_lm", **options):
    in_4_bits(zoo.model(family, task), task, **options).save_pretrained(folder)
    tiny.tokenizer(family).save_pretrained(folder)
    return str(folder)


def logits_of(model, task, examples):
    return torch.cat(reference.step_loss(model, task, examples)[0]).detach()


@pytest.mark.parametrize(
    ("family", "task", "options"),
    [
        ("llama", "causal_lm", NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}),
        pytest.param("gpt2", "causal_lm", {"bnb_4bit_quant_type": "fp4"}, marks=pytest.mark.slow),
        pytest.param("bert", "classification", NF4, marks=pytest.mark.slow),
        pytest.param("t5", "seq2seq", NF4, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_stored_checkpoint_gives_bitsandbytes_logits_with_no_setting(zoo, tmp_path, family, task, options):
    base = stored_in_4_bits(tmp_path, zoo, family, task, **options)
    theirs = in_4_bits(base, task)
    settings = zoo.job(task, family, Model_name=base, **LORA)
    session = jobs.session(settings)
    feed = session.loader.load_batch(1)
    (batch,) = jobs.micro_batches(session, feed)
    wanted = logits_of(theirs, task, feed.placement.examples)
    np.testing.assert_allclose(our_logits(session, feed, batch.examples), wanted, atol=2e-5)

    quantized = {name for name, module in theirs.named_modules() if type(module).__name__ == "Linear4bit"}
    paths = session.model.tuning.quantization.paths
    ours = {session.job.architecture.name_of(f"{path}weight").removesuffix(".weight") for path in paths}
    assert ours == quantized - {"bert.pooler.dense", "classifier"}  # Those are the head, which trains.
    assert Job(jobs.config(settings), "train", with_weights=False).source.quantization.paths == paths
    if "llm_int8_skip_modules" not in options:
        on_load = Job(jobs.config(zoo.job(task, family, **QLORA)), "train")
        assert on_load.source.quantization.paths == paths


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_quantising_on_load_gives_the_nibbles_that_bitsandbytes_stores(zoo, tmp_path, family):
    stored = Job(
        jobs.config(zoo.job("causal_lm", family, Model_name=stored_in_4_bits(tmp_path, zoo, family, **NF4))),
        None,
    )
    on_load = Job(jobs.config(zoo.job("causal_lm", family, **QLORA)), None)
    assert on_load.source.quantization == stored.source.quantization
    for path in stored.source.quantization.paths:
        name = stored.architecture.name_of(f"{path}weight")
        ours, theirs = (job.source.tensors[name] for job in (on_load, stored))
        np.testing.assert_array_equal(*(each.read_quantized().parts.nibbles for each in (ours, theirs)))
        np.testing.assert_allclose(ours(), theirs(), rtol=0.01)


@pytest.mark.slow
def test_three_steps_equal_pefts_and_the_adapter_and_the_export_give_its_logits(zoo, tmp_path):
    base = stored_in_4_bits(tmp_path / "base", zoo, **NF4)
    torch.manual_seed(1)
    options = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=5, target_modules="all-linear")
    theirs = peft.get_peft_model(in_4_bits(base), options)
    theirs.save_pretrained(tmp_path / "start")
    settings = zoo.job("causal_lm", "llama", Model_name=base, Training_steps=3, Optimizer_learning_rate=0.03)
    settings |= {"Optimizer_schedule": "constant", "Optimizer_warmup": 0.0, "Optimizer_clip_norm": None}
    settings |= {"Optimizer_weight_decay": 0.0, "Model_adapter": str(tmp_path / "start")}
    ours = jobs.run(tmp_path / "run", settings)

    loader = jobs.session(settings).loader
    stepper = torch.optim.AdamW(theirs.parameters(), lr=0.03, weight_decay=0.0)
    for step, found in enumerate(ours.losses, 1):
        _, loss = reference.step_loss(theirs, "causal_lm", loader.examples(step))
        assert found == pytest.approx(loss.item(), abs=1e-5)
        loss.backward(), stepper.step(), stepper.zero_grad()
    examples = loader.examples(1)
    wanted = logits_of(theirs, "causal_lm", examples)
    assert (wanted - logits_of(in_4_bits(base), "causal_lm", examples)).abs().max() > 0.1
    adapted = peft.PeftModel.from_pretrained(in_4_bits(base), ours.path("adapter"), is_trainable=True)
    for model in (adapted, reference.load(ours.model, "causal_lm")):
        torch.testing.assert_close(logits_of(model, "causal_lm", examples), wanted, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def plain_run(zoo, tmp_path_factory):
    return layouts.plain_runs(zoo, tmp_path_factory)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {
            "Model_recompute": True,
            "Training_micro_batch_size": 1,
            "Hardware_xla": True,
            "Hardware_static_shapes": True,
        },
        {"Hardware_cpu_replicas": 3, "Hardware_sharding": "full"},
    ],
    ids=str,
)
def test_every_layout_gives_the_same_run(plain_run, tmp_path, layout):
    layouts.assert_same_with(
        layout, *plain_run("causal_lm", "llama", Model_lora_dropout=0.1, **QLORA), tmp_path
    )


@pytest.mark.slow
def test_the_export_and_the_adapter_score_and_write_what_training_did(zoo, plain_run, tmp_path):
    """The gin file that trained it still asks for 4 bits, which must not round the merged export again."""
    settings, trained = plain_run("causal_lm", "llama", Model_lora_dropout=0.1, **QLORA)
    texts = []
    for model in ({"Model_name": trained.model}, {"Model_adapter": trained.path("adapter")}):
        scored = jobs.run(tmp_path / next(iter(model)), settings | model, "eval")
        assert scored.json("eval.json")["loss"] == pytest.approx(trained.json("eval.json")["loss"], abs=1e-5)
        predicted = jobs.run(
            tmp_path / f"texts-{len(texts)}", settings | model, "predict", Data_predict=settings["Data_eval"]
        )
        texts.append(predicted.predictions)
    assert texts[0] == texts[1]
    on_its_base = Job(jobs.config(settings, Model_adapter=trained.path("adapter")), "eval").build("float32")
    assert any(parameter.packed for parameter in on_its_base.parameters.values())


@pytest.mark.slow
def test_a_saved_model_keeps_its_base_in_4_bits_and_loads_quietly(zoo, tmp_path, caplog):
    """The export itself checks that the SavedModel gives the trainer's outputs."""
    settings = zoo.job("classification", "bert", shallow=True, Model_quantization="nf4")
    served = tf.saved_model.load(jobs.run(tmp_path, settings, "export").path("saved_model/1"))
    assert tf.uint8 in {weight.dtype for weight in served.weights}
    assert "custom gradients" not in caplog.text


@pytest.mark.slow
def test_a_merged_export_that_is_named_as_dpos_reference_is_not_rounded_again(zoo, plain_run, tmp_path):
    _, tuned = plain_run("causal_lm", "llama", Model_lora_dropout=0.1, **QLORA)
    named = {"Model_adapter": tuned.path("adapter"), "Preference_reference": tuned.model}
    settings = zoo.job("preference", "llama", Data_eval=zoo.data("preference", 7), **named)
    trained = jobs.run(tmp_path / "run", settings)
    assert trained.losses[0] == pytest.approx(np.log(2), abs=1e-5)
    scored = jobs.run(tmp_path / "eval", settings, "eval", Model_adapter=trained.path("adapter"))
    assert scored.json("eval.json")["loss"] == pytest.approx(trained.json("eval.json")["loss"], abs=1e-5)


@pytest.mark.slow
def test_a_merged_export_that_was_then_trained_in_full_can_be_quantised(zoo, plain_run, tmp_path):
    _, tuned = plain_run("causal_lm", "llama", Model_lora_dropout=0.1, **QLORA)
    settings = zoo.job("causal_lm", "llama", Model_name=tuned.model, Training_steps=1)
    further = jobs.run(tmp_path, settings).model
    assert Job(jobs.config(settings, Model_name=further, Model_quantization="nf4"), None).source.quantization


@pytest.mark.slow
def test_dpos_reference_is_the_same_4_bit_base(zoo, plain_run, tmp_path):
    """The base is itself a QLoRA run's export, as when DPO follows supervised tuning."""
    base = plain_run("causal_lm", "llama", Model_lora_dropout=0.1, **QLORA)[1].model
    settings = zoo.job("preference", "llama", Model_name=base, Data_eval=zoo.data("preference", 7), **QLORA)
    trained = jobs.run(tmp_path / "run", settings)
    assert trained.losses[0] == pytest.approx(np.log(2), abs=1e-5)
    plain = {name: value for name, value in settings.items() if not name.startswith("Model_")}
    scored = jobs.run(tmp_path / "eval", plain, "eval", Model_name=trained.model)
    assert scored.json("eval.json")["loss"] == pytest.approx(trained.json("eval.json")["loss"], abs=1e-5)


@pytest.mark.parametrize("more", [{}, {"Model_trainable_layers": 1}, {"Model_trainable_layers": 0}], ids=str)
def test_a_4_bit_base_with_nothing_else_to_train_is_refused(zoo, more):
    with pytest.raises(UserError, match="LoRA"):
        jobs.session(zoo.job("causal_lm", "gpt2", Model_quantization="nf4", **more))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}, "8 bits"),
        ({"load_in_8bit": True}, "8 bits"),
    ],
)
def test_other_schemes_are_refused_by_name(zoo, tmp_path, settings, named):
    folder = Path(shutil.copytree(zoo.model("llama", "causal_lm"), tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(UserError, match=named):
        jobs.session(zoo.job("causal_lm", "llama", Model_name=str(folder), **LORA))


@pytest.mark.parametrize(
    ("ending", "change", "named"),
    [
        (".absmax", None, "lacks"),
        ("", lambda values: values[:-1], "nibbles"),
        (".nested_absmax", lambda values: values * np.nan, "not finite"),
        (".quant_state.bitsandbytes__nf4", lambda values: values[:-3], "quant_state"),
    ],
)
def test_a_damaged_4_bit_checkpoint_is_refused(zoo, tmp_path, ending, change, named):
    base = stored_in_4_bits(tmp_path, zoo, **NF4)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    name = f"model.layers.1.mlp.up_proj.weight{ending}"
    values = tensors.pop(name)
    safetensors.numpy.save_file(
        tensors | ({name: change(values)} if change else {}), tmp_path / "model.safetensors"
    )
    with pytest.raises(UserError, match=named):
        jobs.session(zoo.job("causal_lm", "llama", Model_name=base, **LORA))
