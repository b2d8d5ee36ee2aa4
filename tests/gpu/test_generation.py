"""Generation and GRPO on mock cards. The loops are compiled and placed, but their bodies never run."""

import pytest

from tests.gpu.runs import ON_CARDS, MockRun
from tests.tasks.test_grpo import job

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "layout",
    [
        {"Hardware_precision": "float16"},
        {"Hardware_precision": "bfloat16", "Hardware_sharding": "full", "Model_quantization": "nf4"},
    ],
    ids=["float16", "FSDP, QLoRA"],
)
def test_grpo_samples_trains_and_exports_on_two_cards(zoo, tmp_path, layout):
    settings = job(zoo, tmp_path, Model_lora_rank=2, GRPO_beta=0.1, Data_eval_share=0.3)
    run = MockRun(tmp_path / "run", settings | ON_CARDS | layout, cards=2)
    assert (run.status["state"], run.status["replicas"]) == ("finished", 2)
    assert "attention" in run.status["kernels"] and "Going on without" not in run.log
    assert run.checkpoints().steps() == [4] and run.weights and "reward" in run.json("eval.json")
    assert run.steps[-1]["peak"] <= run.steps[-1]["plan"]
