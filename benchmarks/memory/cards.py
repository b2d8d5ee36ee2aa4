"""The fewest cards that the memory formula asks for, as Markdown: python -m benchmarks.memory.cards"""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support import synthetic
from benchmarks.support.sessions import bindings
from trainer import load_config
from trainer.data.split import Split
from trainer.jobs.job import Job
from trainer.kernels import KERNELS
from trainer.planning.host_memory import host_bytes
from trainer.planning.memory import GIB
from trainer.planning.planner import Planner, Target

MODELS = {"1B": "llama-1b", "8B": "llama3-8b", "13B": "llama-13b", "70B": "llama3-70b"}
METHODS: dict[str, dict[str, Any]] = {
    "all weights": {},
    "LoRA, rank 16": {"Model.lora_rank": 16},
    "QLoRA, rank 16": {"Model.lora_rank": 16, "Model.quantization": "nf4"},
}
MEMORIES = (12, 24, 40, 80)
LENGTH = 2048


def fewest(job: Job, model: Any, memory: int) -> str:
    target = Target("GPU", "a card", 1, "bfloat16", memory * GIB)
    planner = Planner(job.task, model, Split("train", ""), {"tokens": LENGTH}, target, KERNELS)
    return (
        "1" if planner.max_rows(True, planner.replica_batch_size) else str(planner.fewest_devices() or "none")
    )


def row(size: str, method: str, root: Path) -> str:
    name = synthetic.model(MODELS[size], root)
    settings = {"Run.task": "causal_lm", "Model.name": name} | METHODS[method]
    job = Job(load_config([], bindings(settings | {"Training.batch_size": 256})), "train", with_weights=False)
    model = job.build("bfloat16")
    cards = [fewest(job, model, memory) for memory in MEMORIES]
    host = Target("GPU", "a card", int(cards[-1]), "bfloat16", MEMORIES[-1] * GIB)
    planner = Planner(job.task, model, Split("train", ""), {"tokens": LENGTH}, host)
    return f"| {size} | {method} | {' | '.join(cards)} | {host_bytes(planner, 'full') / GIB:.1f} |"


def main() -> None:
    print(f"| Llama | Trained | {' | '.join(f'{each} GiB cards' for each in MEMORIES)} | Host, GiB |")
    print("|---" * (3 + len(MEMORIES)) + "|")
    with tempfile.TemporaryDirectory() as root:
        for method in METHODS:
            for size in MODELS:
                print(row(size, method, Path(root)))


if __name__ == "__main__":
    main()
