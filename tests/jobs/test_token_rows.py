"""Frozen token tables learn the special tokens that the base model never did."""

import shutil

import numpy as np
import peft
import pytest
import torch

from tests.hub.test_adapter_files import assert_same_logits, edit_tensors
from tests.support import jobs, reference
from tests.support import zoo as tiny
from trainer.jobs.job import Job
from trainer.jobs.token_rows import find_untrained_rows

END = tiny.VOCABULARY.index("[SEP]")
SPARE = tiny.VOCABULARY.index("[MASK]")
INPUT, OUTPUT = "body.words.", "heads.language.output."


def with_unlearnt_end(zoo, folder, family):
    """The end token's rows are nearly those of a token that no text has."""

    def unlearn(name, tensor):
        if "embed_tokens" in name or "lm_head" in name:
            tensor[END] = tensor[SPARE] * 1.01
        return tensor

    shutil.copytree(zoo.model(family, "causal_lm", shallow=True), folder)
    edit_tensors(folder / "model.safetensors", unlearn)
    return str(folder)


def chats(folder):
    turns = [(f"w{number} w7", f"w{number + 1}") for number in range(8)]
    records = [
        {"messages": [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]}
        for request, reply in turns
    ]
    return tiny.write_jsonl(folder / "chats.jsonl", records)


def test_twins_zeros_and_the_mean_are_unlearnt():
    table = np.random.default_rng(0).normal(1, 1, (5000, 32)).astype(np.float32)
    table[4500] = table[3] + 0.01
    table[[7, 8]] = 0
    table[9] = table.mean(0)
    assert find_untrained_rows(table, {1, 2, 7, 9, 4500, 4999}) == {7, 9, 4500}


@pytest.mark.parametrize(
    ("family", "task", "settings", "tables"),
    [
        ("llama", "causal_lm", {"Model_lora_rank": 2}, [INPUT]),
        ("llama3", "causal_lm", {"Model_lora_rank": 2}, [INPUT, OUTPUT]),
        ("llama3", "preference", {"Model_lora_rank": 2}, [INPUT, OUTPUT]),
        ("llama3", "causal_lm", {"Model_lora_rank": 2, "Model_trainable_layers": 1}, [OUTPUT]),
        ("llama", "causal_lm", {"Model_trainable_layers": 1}, [INPUT]),
        ("llama", "causal_lm", {}, []),
        ("llama", "causal_lm", {"Model_lora_rank": 2, "Model_unfreeze_embeddings": False}, []),
    ],
    ids=str,
)
def test_the_rows_that_train(zoo, tmp_path, family, task, settings, tables):
    def trained(base):
        job = Job(jobs.config(zoo.job(task, family, Model_name=base, **settings)), "train")
        job.choose_token_rows(job.datasets.for_training()[0])
        return job.token_rows, {each.path for each in job.build("float32").trained}

    rows, paths = trained(with_unlearnt_end(zoo, tmp_path / "base", family))
    assert rows == dict.fromkeys(tables, (END,))
    rows_of_learnt, paths_of_learnt = trained(zoo.model(family, "causal_lm", shallow=True))
    assert not rows_of_learnt
    assert paths - paths_of_learnt == {f"{table}token_rows" for table in tables}


@pytest.mark.slow
def test_a_sharded_and_compiled_run_trains_the_rows_as_peft_does(zoo, tmp_path):
    base = with_unlearnt_end(zoo, tmp_path / "base", "llama3")
    settings = zoo.job("causal_lm", "llama3", Model_name=base, Data_train=chats(tmp_path), Model_lora_rank=2)
    settings |= reference.THREE_STEPS
    start = jobs.session(settings)
    layout = {"Hardware_cpu_replicas": 2, "Hardware_sharding": "full", "Hardware_xla": True}
    ours = jobs.run(tmp_path / "run", settings | layout)

    indices = {"embed_tokens": [END], "lm_head": [END]}
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear", trainable_token_indices=indices)
    theirs = peft.get_peft_model(reference.load(base, "causal_lm"), config).eval()
    for path, parameter in start.model.parameters.items():
        if path.endswith("lora_a"):
            module = start.job.architecture.name_of(path.replace("lora_a", "weight")).removesuffix(".weight")
            factor = theirs.get_parameter(f"base_model.model.{module}.lora_A.default.weight")
            factor.data = torch.tensor(start.weights.value(parameter))
    steps = iter((1, 2, 3))

    def loss_of(_):
        return reference.step_loss(theirs, "causal_lm", start.loader.examples(next(steps)))[1]

    np.testing.assert_allclose(ours.losses, reference.three_steps(theirs, loss_of, 8), atol=2e-5)
    assert_same_logits(reference.load(ours.model, "causal_lm"), theirs)
    assert_same_logits(
        peft.PeftModel.from_pretrained(reference.load(base, "causal_lm"), ours.path("adapter")), theirs
    )


@pytest.mark.slow
def test_preferences_start_level_with_the_reference_and_move_the_row_in_half_precision(zoo, tmp_path):
    base = with_unlearnt_end(zoo, tmp_path / "base", "llama")
    settings = zoo.job("preference", "llama", Model_name=base, Model_lora_rank=2, Training_steps=2)
    ours = jobs.run(tmp_path / "run", settings, Hardware_precision="bfloat16", Optimizer_weight_decay=0.0)
    assert ours.losses[0] == pytest.approx(np.log(2), abs=1e-5)
    before = reference.load(base, "causal_lm").lm_head.weight.detach().numpy()
    moved = (ours.weights["model.embed_tokens.weight"] != before).any(1)
    assert np.flatnonzero(moved).tolist() == [END]
