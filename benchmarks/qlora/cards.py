"""QLoRA's peak memory on a mock card, beside the plan's: python -m benchmarks.qlora.cards

Each case trains a Llama with random weights for two steps, on a card that is no larger than it must fit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.support import synthetic
from tests.mock_cuda import build, patches

GIB = 2**30


class Case(NamedTuple):
    model: str
    length: int
    card_gib: int


CASES = {
    "8b": Case("llama3-8b", 2048, 12),
    "8b-long": Case("llama3-8b", 16384, 24),
    "narrow": Case("llama-narrow", 512, 4),  # checks the benchmark itself
}


def train(case: Case) -> dict[str, int]:
    """Runs in a process that has the mock card. It stops before the export, which needs no card."""
    from benchmarks.support import sessions

    # isort: split
    import tensorflow as tf

    patches.apply()
    with tempfile.TemporaryDirectory() as root:
        settings = synthetic.full_rows(case.model, "causal_lm", Path(root), 2, case.length)
        settings |= {"Model.quantization": "nf4", "Model.lora_rank": 16, "Hardware.precision": "bfloat16"}
        session = sessions.open_session(sessions.bindings(settings | {"Training.micro_batch_size": 1}))
        for prepared in session.calls([range(1, 2), range(2, 3)]):
            session.runner(prepared.call).read_metrics()
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    return {"peak": peak, "plan": session.plan.footprint.total, "recompute": session.plan.recompute}


def measure(name: str) -> str:
    case = CASES[name]
    # The values are garbage in any case, so large copies are skipped, and the host need not hold the card.
    card = {"MOCK_CUDA_MIB": str(1024 * case.card_gib), "MOCK_CUDA_MOVE_LIMIT": "4096"}
    environment = os.environ | card | build.environment(os.environ | card)
    command = [sys.executable, "-m", "benchmarks.qlora.cards", "--on-card", name]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = json.loads(printed.splitlines()[-1])
    return (
        f"{case.model}, {case.length:,} tokens, on {case.card_gib} GiB, "
        f"{'with' if found['recompute'] else 'without'} recomputation: peak {found['peak'] / GIB:.2f} GiB, "
        f"plan {found['plan'] / GIB:.2f} GiB ({found['plan'] / found['peak'] - 1:+.0%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["8b", "8b-long"], choices=list(CASES))
    parser.add_argument("--on-card", choices=list(CASES), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.on_card:
        print(json.dumps(train(CASES[options.on_card])))
        return
    for name in options.cases:
        print(measure(name), flush=True)


if __name__ == "__main__":
    main()
