"""Every kind of task on TensorFlow's real GPU runtime: what a step asks of the host and of the cards."""

from typing import NamedTuple

import pytest

from tests.gpu.runs import ON_CARDS, MockRun

pytestmark = pytest.mark.gpu

ACCUMULATING = {"Training_micro_batch_size": 2}
FSDP = {"Hardware_sharding": "full"}
BFLOAT16 = {"Hardware_precision": "bfloat16"}
# The batch arrives on the host, and is cut there into each card's part.
EXPECTED_ON_HOST = {"_Arg", "Unpack"}


class Case(NamedTuple):
    task: str
    family: str
    cards: int
    settings: dict
    collectives: int  # in a step
    capability: int = 90


CASES = {
    "classification": Case("classification", "bert", 1, {}, 0),
    "tagging, accumulating": Case("tagging", "bert", 2, ACCUMULATING, 1),
    "answers, Adafactor": Case(
        "question_answering", "bert", 1, {"Optimizer_name": "adafactor"} | ACCUMULATING, 0
    ),
    # Each of three buffers is gathered and scattered. The losses and the norm are all-reduced.
    "masked LM, ZeRO-1": Case("masked_lm", "bert", 2, {"Hardware_sharding": "optimizer"}, 2 * 3 + 2),
    # In each micro-batch, all four buffers are scattered, the two outside the block are gathered, and the
    # block is gathered as one message for each pass.
    "causal LM, FSDP": Case("causal_lm", "llama", 2, FSDP | BFLOAT16, 8 + 2),
    "classification, FSDP": Case("classification", "bert", 2, FSDP | ACCUMULATING, 2 * 8 + 2),
    "seq2seq on T4s": Case("seq2seq", "t5", 2, {"Model_recompute": True}, 1, capability=75),
    "embedding": Case("embedding", "bert", 2, {}, 2),
    "embedding, two passes": Case("embedding", "bert", 2, {"Training_micro_batch_size": 8}, 2),
    "DPO, LoRA": Case("preference", "llama", 2, {"Model_lora_rank": 2} | BFLOAT16, 1),
    "reward model": Case("preference", "llama", 2, {"Run_task": "reward_model"}, 1),
    "Qwen3.5 with experts": Case("causal_lm", "qwen3.5-moe", 1, {}, 0),
    "distillation": Case("causal_lm", "llama", 1, {"Distillation_teacher": "itself"} | BFLOAT16, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_a_job_trains_scores_saves_and_exports(zoo, tmp_path, name):
    case = CASES[name]
    shallow = case.family != "qwen3.5-moe"  # It has two kinds of layer.
    settings = zoo.job(case.task, case.family, rows=32, shallow=shallow, Data_eval=zoo.data(case.task, 8))
    settings |= ON_CARDS | case.settings
    if "Distillation_teacher" in settings:
        settings["Distillation_teacher"] = settings["Model_name"]
    run = MockRun(tmp_path, settings, cards=case.cards, MOCK_CUDA_CAPABILITY=str(case.capability))

    status = run.status
    assert (status["state"], status["replicas"]) == ("finished", case.cards)
    assert status["precision"] == settings.get("Hardware_precision", "float16")
    assert ("attention" in status["kernels"]) == (case.capability >= 80)
    assert run.checkpoints().steps() == [4] and run.weights and run.json("eval.json")["examples"]

    assert run.host_ops <= EXPECTED_ON_HOST
    step = run.last_step
    assert step["copies to card"] == case.cards
    assert step["copies to host"] == step["copies between cards"] == step["synchronizations"] == 0
    assert step["collectives"] == case.collectives
    assert step["cuModuleLoadData"] == 0  # which a program that was compiled again would need
    assert run.steps[-1]["peak"] <= run.steps[-1]["plan"]
