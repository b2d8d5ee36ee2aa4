"""Which precision `auto` gives each job on a GPU. The cards are pretended, and the CPU does their work."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import tensorflow as tf
import torch

import trainer
from tests.support import jobs
from trainer.errors import UserError
from trainer.jobs import connect as connecting
from trainer.planning.kernels import check
from trainer.runtime import devices, precision
from trainer.runtime.precision import RangeNeed


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    """Gives the precisions that the kernels were checked in, and "connect" where the devices were taken."""
    events = []
    on_cpus = devices._on_cpus_or_gpus

    def connect(*arguments):
        events.append("connect")
        return on_cpus(*arguments)

    def fail_check(capability, checked, seconds):
        events.append(checked)
        return dict.fromkeys(check.KERNELS, "there is no card")

    def plug_in(capability):
        def choose(hardware, _kind, _capability, need):
            return precision.choose_precision(hardware, "GPU", capability, need)

        monkeypatch.setattr(check, "visible_cards", lambda: [check.Card("A card", capability)])
        monkeypatch.setattr(devices, "choose_precision", choose)
        return events

    monkeypatch.setattr(devices, "_on_cpus_or_gpus", connect)
    monkeypatch.setattr(check, "_run_trials", fail_check)
    check.check_kernel_support.cache_clear()
    yield plug_in
    check.check_kernel_support.cache_clear()


def copy_of(source, folder, weights=torch.float32, **config):
    shutil.copytree(source, folder)
    stored = json.loads((folder / "config.json").read_text())
    del stored["dtype"]
    (folder / "config.json").write_text(json.dumps(stored | config))
    tensors = safetensors.torch.load_file(Path(source, "model.safetensors"))
    converted = {name: tensor.to(weights) for name, tensor in tensors.items()}
    safetensors.torch.save_file(converted, folder / "model.safetensors")
    return str(folder)


def planned(settings, device, **more):
    return trainer.run(jobs.config(settings, Hardware_device=device, **more), "plan")["precision"]


@pytest.mark.parametrize(
    ("stored", "on_an_a100"),
    [
        ({}, "float16"),
        ({"dtype": "float16", "weights": torch.float16}, "float16"),
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"torch_dtype": "bfloat16"}, "bfloat16"),
        ({"dtype": "float32", "weights": torch.bfloat16}, "bfloat16"),
    ],
    ids=str,
)
def test_a_checkpoint_in_bfloat16_gets_it_on_cards_that_have_it(zoo, tmp_path, stored, on_an_a100):
    settings = zoo.job(Model_name=copy_of(zoo.model(), tmp_path / "model", **stored))
    assert (planned(settings, "A100"), planned(settings, "T4")) == (on_an_a100, "float16")


def test_gemma_needs_no_setting_on_any_card(zoo, caplog):
    caplog.set_level("INFO", "trainer")
    settings = zoo.job("causal_lm", "gemma2")
    assert [planned(settings, card) for card in ("L4", "T4", "V100")] == ["bfloat16", "float32", "float32"]
    assert "on L4 in bfloat16: a model's activations overflow float16" in caplog.text
    with pytest.raises(UserError, match="overflow float16"):
        planned(settings, "L4", Hardware_precision="float16")


def test_every_model_that_a_mode_runs_has_a_say(zoo, tmp_path):
    wide = copy_of(zoo.model(), tmp_path / "wide", dtype="bfloat16")
    notes = {"reference": {"name": wide, "revision": None, "adapter": None}}
    tuned = copy_of(zoo.model(), tmp_path / "tuned", tf_trainer=notes)
    modes = ["train", "find_lr", "plan", "eval", "predict"]

    def modes_in_bfloat16(**settings):
        config = jobs.config(zoo.job(**settings))
        return [mode for mode in modes if connecting.job_range_need(config, mode)]

    assert modes_in_bfloat16() == []
    assert modes_in_bfloat16(Model_decoder_name=wide) == modes
    assert modes_in_bfloat16(Distillation_teacher=wide) == ["train", "find_lr", "plan"]
    assert modes_in_bfloat16(Run_task="preference", Preference_reference=wide) == modes[:4]
    assert modes_in_bfloat16(Run_task="preference", Model_name=tuned) == ["eval"]


def test_a_resumed_run_asks_about_its_own_commit(zoo, tmp_path, monkeypatch):
    (tmp_path / "job.json").write_text(json.dumps({"commits": {"owner/model": "abc"}}))
    stored = json.loads(Path(zoo.model(), "config.json").read_text())
    by_revision = {"abc": stored | {"dtype": "bfloat16"}, None: stored}
    monkeypatch.setattr(connecting.lookup, "stored_config", lambda name, revision: by_revision[revision])
    config = jobs.config(zoo.job(Model_name="owner/model", Run_output_dir=str(tmp_path)))
    assert connecting.job_range_need(config, "train") == RangeNeed.STORED_IN_BFLOAT16
    assert connecting.job_range_need(config, "eval") == RangeNeed.NONE


@pytest.mark.parametrize(("capability", "checks", "tf32"), [(90, ["bfloat16"], True), (75, [], False)])
def test_the_kernel_check_and_tf32_follow_the_choice(zoo, plug_in, capability, checks, tf32):
    events = plug_in(capability)
    trainer.run(jobs.config(zoo.job("causal_lm", "gemma2", Hardware_xla=None)), "plan")
    assert events == [*checks, "connect"]
    assert tf.config.experimental.tensor_float_32_execution_enabled() == tf32


@pytest.mark.slow
def test_exports_of_a_bfloat16_checkpoint_stay_out_of_float16(zoo, plug_in, tmp_path, caplog):
    caplog.set_level("INFO", "trainer")
    plug_in(80)
    source = copy_of(zoo.model(shallow=True), tmp_path / "source", torch.bfloat16)
    settings = zoo.job(Model_name=source, Training_steps=1, Data_eval=zoo.data(rows=5))
    first = jobs.run(tmp_path / "first", settings, Model_lora_rank=2)
    assert "bfloat16: a checkpoint came in bfloat16" in caplog.text
    assert first.json("model/config.json")["dtype"] == "float32"
    second = jobs.run(tmp_path / "second", settings, Model_name=first.model)
    scored = jobs.run(tmp_path / "scored", settings, "eval", Model_name=second.model)
    adapted = jobs.run(tmp_path / "adapted", settings, "eval", Model_adapter=first.path("adapter"))
    for output in (first, second, scored, adapted):
        assert output.json("status.json")["precision"] == "bfloat16"
    assert trainer.load(second.folder)._placed.runtime.precision == "bfloat16"


@pytest.mark.slow
def test_a_run_begun_in_float16_resumes_in_bfloat16(zoo, plug_in, tmp_path):
    source = copy_of(zoo.model(shallow=True), tmp_path / "source", dtype="bfloat16")
    settings = zoo.job(Model_name=source, Training_steps=4, Optimizer_schedule="constant", Optimizer_warmup=0)
    unbroken = jobs.run(tmp_path / "unbroken", settings)
    plug_in(80)
    jobs.run(tmp_path / "run", settings, Training_steps=2, Hardware_precision="float16")
    resumed = jobs.run(tmp_path / "run", settings)
    status = resumed.json("status.json")
    assert (status["resumed_from"], status["precision"]) == (2, "bfloat16")
    assert resumed.losses == pytest.approx(unbroken.losses, rel=0.05)
