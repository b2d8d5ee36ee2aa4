"""What the adapter of a 4-bit run records of its base, and where it loads."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch

from tests.hub.test_adapter_files import IDS, edit_tensors, starting_weights, values, write_moved
from tests.hub.test_qlora import NF4, in_4_bits, stored_in_4_bits
from tests.support import reference
from trainer import UserError


def train_adapter(zoo, base, folder, task="causal_lm", **settings):
    settings |= {"Model_lora_rank": 2, "Data_train": zoo.data(task)}
    return write_moved(starting_weights(base, task, purpose="train", **settings), folder)


def assert_merges_to_the_export(base, run):
    loaded = values(starting_weights(base, adapter=run / "adapter"))
    for path, merged in values(starting_weights(run / "model")).items():
        lora_a, lora_b = (loaded.get(path.replace("weight", name)) for name in ("lora_a", "lora_b"))
        settings = json.loads((run / "adapter/adapter_config.json").read_text())
        is_adapted = path.endswith("weight") and lora_a is not None
        change = lora_b @ lora_a * settings["lora_alpha"] / settings["r"] if is_adapted else 0
        np.testing.assert_allclose(loaded[path] + change, merged, atol=1e-6, err_msg=path)


def assert_same_logits_in_peft(base_model, run, task):
    theirs = peft.PeftModel.from_pretrained(base_model, run / "adapter", is_trainable=True)
    merged = reference.load(run / "model", task)
    torch.testing.assert_close(theirs(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_an_adapter_has_its_base_quantised_as_in_training(zoo, tmp_path, family):
    base = shutil.copytree(zoo.model(family, "causal_lm"), tmp_path / "base")
    adapter = train_adapter(zoo, base, tmp_path, Model_quantization="nf4")
    assert_merges_to_the_export(base, tmp_path)
    assert_same_logits_in_peft(in_4_bits(base, **NF4), tmp_path, "causal_lm")

    edit_tensors(base / "model.safetensors", lambda name, each: each * 1.001 if ".1.mlp" in name else each)
    with pytest.raises(UserError, match=r"not the base model.*\.1\.mlp.* has other values"):
        starting_weights(base, adapter=adapter)


def test_a_classifier_loads_in_peft_if_its_head_is_kept_out_of_4_bits(zoo, tmp_path):
    task = "classification"
    base = zoo.model("bert", task)
    adapter = train_adapter(zoo, base, tmp_path, task, Model_quantization="nf4")
    head = peft.PeftConfig.from_pretrained(adapter).modules_to_save
    theirs = in_4_bits(base, task, llm_int8_skip_modules=head, **NF4)
    assert_same_logits_in_peft(theirs, tmp_path, task)


def test_an_adapter_that_trained_without_4_bits_may_run_on_them(zoo, tmp_path):
    base = zoo.model("llama", "causal_lm")
    adapter = train_adapter(zoo, base, tmp_path)
    assert not starting_weights(base, adapter=adapter).model.tuning.quantization
    assert starting_weights(base, adapter=adapter, Model_quantization="nf4").model.tuning.quantization


def test_an_adapter_of_a_stored_4_bit_base_fits_only_that_base(zoo, tmp_path):
    base = stored_in_4_bits(tmp_path / "base", zoo, bnb_4bit_quant_type="fp4")
    adapter = train_adapter(zoo, base, tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "model/config.json").read_text())
    assert_merges_to_the_export(base, tmp_path)
    with pytest.raises(UserError, match="not the base model"):
        starting_weights(zoo.model("llama", "causal_lm"), adapter=adapter)
