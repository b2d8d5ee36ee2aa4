"""Checkpoints with a vision tower: the text model trains, and the export is the class that it came as."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import trainer
from tests.hub.test_adapters import LORA, logits_of
from tests.hub.test_hub import hub  # noqa: F401
from tests.hub.test_loading import assert_same, loaded
from tests.support import jobs, reference
from tests.support.mock_hub import MODEL
from trainer import UserError
from trainer.jobs.job import Job


def load_whole(folder):
    model, problems = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(problems.values()), problems
    return model.eval()


def tower_weights(model):
    state = model.state_dict()
    return {name: state[name] for name in state if "language_model" not in name and "lm_head" not in name}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"), [("gemma3", {}), ("gemma4", LORA), ("qwen3.5", LORA), ("qwen3.5-moe", {})], ids=str
)
def test_the_text_model_trains_and_the_tower_is_exported_unchanged(zoo, tmp_path, family, more):
    base = shutil.copytree(zoo.model(family, "causal_lm", with_tower=True), tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"size": 8}')
    settings = zoo.job("causal_lm", "llama", Model_name=str(base), **reference.THREE_STEPS | more)
    ours = jobs.run(tmp_path / "run", settings)
    loader = jobs.session(settings).loader
    examples = loader.examples(1)
    theirs = load_whole(base)
    exported = load_whole(ours.model)

    assert ours.json("model/config.json")["architectures"] == [type(theirs).__name__]
    assert Path(ours.path("model/preprocessor_config.json")).read_text() == '{"size": 8}'
    assert tower_weights(theirs)
    torch.testing.assert_close(tower_weights(exported), tower_weights(theirs), atol=0, rtol=0)
    if more:
        assert ours.losses[0] == pytest.approx(
            reference.step_loss(theirs, "causal_lm", examples)[1].item(), abs=1e-5
        )
        theirs = peft.PeftModel.from_pretrained(theirs, ours.path("adapter"))
        if family == "qwen3.5":
            with pytest.raises(ValueError, match="not found"):
                peft.AutoPeftModelForCausalLM.from_pretrained(ours.path("adapter"))
    else:
        steps = map(loader.examples, (1, 2, 3))
        losses = reference.three_steps(
            theirs, lambda _: reference.step_loss(theirs, "causal_lm", next(steps))[1], 21
        )
        np.testing.assert_allclose(ours.losses, losses, atol=2e-5, rtol=1e-5)
    wanted = logits_of(theirs, "causal_lm", examples)
    torch.testing.assert_close(logits_of(exported, "causal_lm", examples), wanted, atol=1e-4, rtol=1e-4)

    tokenizer = transformers.AutoTokenizer.from_pretrained(ours.model)
    prompt = tokenizer("w1 w2 w3", return_tensors="pt")
    ids = exported.generate(**prompt, max_new_tokens=5, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    (line,) = trainer.load(ours.folder, ["Generation.max_new_tokens=5"]).predict(["w1 w2 w3"])
    assert line["text"].strip() == tokenizer.decode(ids, skip_special_tokens=True).strip()


@pytest.mark.slow
def test_a_classifier_keeps_its_tower_too(zoo, tmp_path):
    base = zoo.model("gemma3", "causal_lm", with_tower=True)
    settings = zoo.job("classification", Model_name=base, Data_eval=zoo.data(), Training_eval_every=9)
    ours = jobs.run(tmp_path, settings)
    examples = jobs.session(settings).train.examples.take(np.arange(21))
    _, loss = reference.step_loss(reference.load(ours.model, "classification"), "classification", examples)
    assert ours.json("eval.json")["loss"] == pytest.approx(loss.item(), abs=1e-5)
    stored = safetensors.numpy.load_file(f"{base}/model.safetensors")
    assert sum("vision" in name for name in ours.weights) == sum("vision" in name for name in stored) > 0


def test_a_record_with_an_image_is_refused(zoo, tmp_path):
    asked = {"role": "user", "content": [{"type": "image", "url": "a.png"}, {"type": "text", "text": "w1"}]}
    file = tmp_path / "rows.jsonl"
    file.write_text(json.dumps({"messages": [asked, {"role": "assistant", "content": "w2"}]}))
    base = zoo.model("gemma3", "causal_lm", with_tower=True)
    with pytest.raises(UserError, match="holds image, but only text"):
        jobs.session(zoo.job("causal_lm", Model_name=base, Data_train=str(file)))


def test_a_text_model_that_transformers_saved_alone_loads_from_qwens_shards(zoo, hub, tmp_path):  # noqa: F811
    base = zoo.model("qwen3.5", "causal_lm", with_tower=True)
    transformers.AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "text")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "text")
    shard = (tmp_path / "text/model.safetensors").rename(
        tmp_path / "text/model.safetensors-00001-of-00001.safetensors"
    )
    index = {"weight_map": dict.fromkeys(safetensors.numpy.load_file(shard), shard.name)}
    (tmp_path / "text/model.safetensors.index.json").write_text(json.dumps(index))
    hub.push(tmp_path / "text")
    assert_same(loaded(MODEL, "causal_lm"), loaded(base, "causal_lm"))


def test_random_weights_give_the_text_model_alone(zoo):
    base = zoo.model("gemma3", "causal_lm", with_tower=True)
    job = Job(jobs.config(zoo.job("causal_lm", Model_name=base, Model_random_weights=True)), "train")
    assert job.architecture.class_name == "Gemma3ForCausalLM"
