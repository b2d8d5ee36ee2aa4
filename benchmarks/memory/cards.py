"""The fewest cards that the memory formula asks for, as Markdown: python -m benchmarks.memory.cards"""

import argparse
import math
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

LLAMAS = ("llama-1b", "llama3-8b", "llama-13b", "llama3-70b")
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


def row(sizes: str, method: str, root: Path) -> str:
    name = synthetic.model(sizes, root)
    settings = {"Run.task": "causal_lm", "Model.name": name} | METHODS[method]
    job = Job(load_config([], bindings(settings | {"Training.batch_size": 256})), "train", with_weights=False)
    model = job.build("bfloat16")
    cards = [fewest(job, model, memory) for memory in MEMORIES]
    host = Target("GPU", "a card", int(cards[-1]), "bfloat16", MEMORIES[-1] * GIB)
    planner = Planner(job.task, model, Split("train", ""), {"tokens": LENGTH}, host)
    weights = sum(math.prod(each.shape) for path, each in model.parameters.items() if "lora" not in path)
    title = f"{sizes}, {weights / 1e9:.1f}B"
    return f"| {title} | {method} | {' | '.join(cards)} | {host_bytes(planner, 'full') / GIB:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=LLAMAS, help="names from benchmarks/support/synthetic.py"
    )
    models = parser.parse_args().models
    print(f"| Model | Trained | {' | '.join(f'{each} GiB cards' for each in MEMORIES)} | Host, GiB |")
    print("|---" * (3 + len(MEMORIES)) + "|")
    with tempfile.TemporaryDirectory() as root:
        for method in METHODS:
            for sizes in models:
                print(row(sizes, method, Path(root)))


if __name__ == "__main__":
    main()
