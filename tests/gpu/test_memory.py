"""The plan against the peak of TensorFlow's own allocator. No kernel runs, so large sizes cost little."""

import pytest

from benchmarks.support import synthetic
from tests.gpu.runs import ON_CARDS, MockRun

pytestmark = pytest.mark.gpu

LLAMA = ("llama-narrow", "causal_lm", 8, 512)
BERT = ("bert-small", "classification", 32, 256)
CASES = {
    "one card": (BERT, 1, {}),
    "accumulating, with no kernels": (BERT, 1, {"Training_micro_batch_size": 4, "Hardware_kernels": "off"}),
    "replicated": (BERT, 2, {"Training_batch_size": 2}),
    "ZeRO-1": (LLAMA, 2, {"Hardware_sharding": "optimizer", "Training_micro_batch_size": 1}),
    "FSDP": (LLAMA, 2, {"Hardware_sharding": "full", "Training_micro_batch_size": 1}),
    "LoRA": (LLAMA, 1, {"Model_lora_rank": 8, "Model_recompute": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_plan_covers_the_allocators_peak(tmp_path, case):
    (model, task, rows, length), cards, layout = CASES[case]
    job = synthetic.full_rows(model, task, tmp_path, rows, length)
    settings = {name.replace(".", "_"): value for name, value in job.items()} | ON_CARDS | layout
    run = MockRun(tmp_path / "run", settings, cards=cards, MOCK_CUDA_MIB="8000", MOCK_CUDA_MOVE_LIMIT="4096")
    step = run.steps[-1]
    assert step["plan"] / 2 < step["peak"] <= step["plan"]


def test_the_plan_covers_the_scratch_of_autotuning(zoo, tmp_path):
    settings = zoo.job(shallow=True) | ON_CARDS
    step = MockRun(tmp_path, settings, XLA_FLAGS="--xla_gpu_autotune_level=4").steps[-1]
    without_autotuning = 33 * 2**20  # which is nearly all cuBLAS's workspace
    assert without_autotuning < step["peak"] <= step["plan"]


def test_plan_mode_takes_the_peak_from_the_cards_compiler(zoo, tmp_path):
    plan = MockRun(tmp_path, zoo.job(shallow=True) | ON_CARDS, "plan").json("plan.json")
    assert plan["method"] == "compiler"
    assert plan["peak_bytes"] > plan["bytes"]["weights"] + plan["bytes"]["moments"]
