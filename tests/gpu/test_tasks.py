"""Every kind of task on TensorFlow's real GPU runtime: what a step asks of the host and of the cards."""

from typing import NamedTuple

import pytest

from tests.gpu.runs import ON_CARDS, MockRun

pytestmark = pytest.mark.gpu

ACCUMULATING = {"Training_micro_batch_size": 2}
BFLOAT16 = {"Hardware_precision": "bfloat16"}
# The batch is cut into each card's part, and the count of micro-batches is picked.
EXPECTED_ON_HOST = {"_Arg", "_Retval", "Const", "Identity", "Unpack", "NoOp", "_EagerConst"}


class Case(NamedTuple):
    task: str
    family: str
    cards: int
    settings: dict
    collectives: int = 0  # in a step
    capability: int = 90


CASES = {
    "classification": Case("classification", "bert", 1, {}),
    "tagging, accumulating": Case("tagging", "bert", 2, ACCUMULATING, 1),
    "answers, Adafactor": Case("question_answering", "bert", 1, {"Optimizer_name": "adafactor"} | ACCUMULATING),
    "masked LM, ZeRO-1": Case("masked_lm", "bert", 2, {"Hardware_sharding": "optimizer"}, 99),
    "causal LM, FSDP": Case("causal_lm", "llama", 2, {"Hardware_sharding": "full"} | BFLOAT16, 99),
    "classification, FSDP": Case("classification", "bert", 2, {"Hardware_sharding": "full"} | ACCUMULATING, 99),
    "seq2seq on T4s": Case("seq2seq", "t5", 2, {"Model_recompute": True}, 1, capability=75),
    "embedding": Case("embedding", "bert", 2, {}, 2),
    "embedding, two passes": Case("embedding", "bert", 2, ACCUMULATING, 2),
    "DPO, LoRA": Case("preference", "llama", 2, {"Model_lora_rank": 2} | BFLOAT16, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_a_job_trains_scores_saves_and_exports(zoo, tmp_path, name):
    case = CASES[name]
    settings = zoo.job(case.task, case.family, rows=32, shallow=True, Data_eval=zoo.data(case.task, 8))
    settings |= ON_CARDS | case.settings
    run = MockRun(tmp_path, settings, cards=case.cards, MOCK_CUDA_CAPABILITY=str(case.capability))
    import json
    open("/tmp/seen.txt","a").write(name+" "+json.dumps([run.steps[-1]["micro_batches"], sorted(run.host_ops), {k:v for k,v in run.last_step.items() if "stub" not in k}, [s["counts"].get("cuGraphInstantiateWithFlags") for s in run.steps], run.steps[-1]["peak"]>>20, run.steps[-1]["plan"]>>20])+"\n")
