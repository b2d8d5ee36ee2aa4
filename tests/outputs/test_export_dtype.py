"""Export.dtype: what model/ holds, who can load it, and changing it on a finished run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.outputs.test_manifest import contents
from tests.support import jobs
from tests.support.sentence_models import checkpoint, edit, embed
from trainer.errors import UserError
from trainer.hub.pretrained import range_need
from trainer.jobs.job import Job
from trainer.runtime.precision import RangeNeed


def read_weights(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


@pytest.mark.slow
def test_a_finished_run_is_exported_again_in_another_type(zoo, tmp_path, monkeypatch):
    settings = zoo.job("causal_lm", "llama", shallow=True, Model_lora_rank=2, Training_steps=2)
    run = jobs.run(tmp_path, settings)
    exact = read_weights(run.model)
    adapter = contents(run.path("adapter"))
    edit(run.model, "config.json", mine=1)
    monkeypatch.setattr("trainer.jobs.session.Session.make_step", None)  # Any training would fail.
    monkeypatch.setattr("trainer.hub.files.shards.FILE_BYTES", 3000)
    for dtype in ("float16", "bfloat16"):
        jobs.run(tmp_path, settings, Export_dtype=dtype)
        rounded = {name: tensor.to(getattr(torch, dtype)) for name, tensor in exact.items()}
        torch.testing.assert_close(read_weights(run.model), rounded, rtol=0, atol=0)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(run.model)
        assert (theirs.dtype, theirs.config.mine) == (getattr(torch, dtype), 1)
        torch.testing.assert_close(dict(theirs.named_parameters()), rounded, rtol=0, atol=0)
        assert contents(run.path("adapter")) == adapter
        assert range_need(run.model, None) == RangeNeed.NONE

    shutil.rmtree(run.path("checkpoints"))
    before = contents(run.model)
    jobs.run(tmp_path, settings, Export_dtype="bfloat16")
    with pytest.raises(UserError, match="finished with Export.dtype=.bfloat16., and has no checkpoint"):
        jobs.run(tmp_path, settings)
    assert contents(run.model) == before


@pytest.mark.slow
def test_an_overflow_loses_no_training_and_an_embedding_model_loads(zoo, tmp_path, monkeypatch):
    start = checkpoint(zoo, tmp_path / "start", "mean", modules.Dense(16, 8), modules.LayerNorm(8))
    dense = Path(start, "2_Dense/model.safetensors")
    stored = safetensors.numpy.load(dense.read_bytes())
    stored["linear.bias"] = np.array([70_000, *stored["linear.bias"][1:]], np.float32)
    safetensors.numpy.save_file(stored, dense)
    settings = zoo.job("embedding", Model_name=start, Training_steps=2)
    with pytest.raises(UserError, match="linear.bias has the value 70000, and float16 ends at 65504"):
        jobs.run(tmp_path / "run", settings, Export_dtype="float16")
    assert not (tmp_path / "run/model").exists()

    monkeypatch.setattr("trainer.jobs.session.Session.make_step", None)  # Any training would fail.
    run = jobs.run(tmp_path / "run", settings, Export_dtype="bfloat16")
    for folder in ("model", "model/2_Dense", "model/3_LayerNorm"):
        assert {tensor.dtype for tensor in read_weights(run.path(folder)).values()} == {torch.bfloat16}
    texts = ["w1 w2", "w3 w4 w5"]
    ours = embed(Job(jobs.config(settings, Model_name=run.model), None), texts)
    theirs = SentenceTransformer(run.model)
    np.testing.assert_allclose(theirs.encode(texts), ours, atol=0.1)  # It computes in bfloat16.
    np.testing.assert_allclose(theirs.float().encode(texts), ours, atol=5e-5)


def test_a_family_that_overflows_float16_is_refused_before_training(zoo, tmp_path):
    with pytest.raises(UserError, match='overflow float16.*Export.dtype="bfloat16"'):
        jobs.run(tmp_path, zoo.job("causal_lm", "gemma2"), Export_dtype="float16")
    assert json.loads((tmp_path / "status.json").read_text())["step"] == 0
