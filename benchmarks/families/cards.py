"""Each family's plan against the allocator's peak on mock cards: python -m benchmarks.families.cards"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support import synthetic
from tests.gpu.runs import ON_CARDS, MockRun

# Each case has a number of cards, and its settings.
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "narrow-qwen3.5": (1, {}),
    "narrow-qwen3.5-moe": (1, {"Model_recompute": True}),
    "narrow-qwen3-moe": (1, {}),
    "narrow-mixtral": (2, {"Model_lora_rank": 8, "Model_quantization": "nf4"}),
    "narrow-gemma4": (2, {"Hardware_sharding": "full"}),
}
ROWS = 8
LENGTH = 512


def row(model: str, root: Path) -> str:
    cards, layout = CASES[model]
    job = synthetic.full_rows(model, "causal_lm", root, ROWS, LENGTH)
    settings = {name.replace(".", "_"): value for name, value in job.items()} | ON_CARDS | layout
    run = MockRun(
        root / f"run-{model}", settings, cards=cards, MOCK_CUDA_MIB="8000", MOCK_CUDA_MOVE_LIMIT="4096"
    )
    peak, plan = (run.steps[-1][name] / 2**20 for name in ("peak", "plan"))
    return (
        f"| {model} | {cards} | {layout} | {peak:,.0f} | {plan:,.0f} | {run.last_step['synchronizations']} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=list(CASES))
    models = parser.parse_args().models
    print(
        "| Model | Cards | Settings | Peak, MiB | Plan, MiB | Waits for the card in a step |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as root:
        os.environ["TRAINER_CACHE"] = f"{root}/cache"
        for model in models:
            print(row(model, Path(root)), flush=True)


if __name__ == "__main__":
    main()
