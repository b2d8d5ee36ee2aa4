"""A step of 4,096 tokens, with experts and with Gated DeltaNet, on this CPU: python -m benchmarks.families"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.support import synthetic
from benchmarks.support.product import command, json_lines, measured, spread

ROWS = 8
LENGTH = 512
# For each model, the ways in which transformers can run its experts.
PEERS = {"narrow-qwen3": [], "narrow-qwen3-moe": ["grouped_mm", "eager"], "narrow-qwen3.5": ["default"]}
# TensorFlow pools its memory. Without these, glibc has PyTorch fault its pages in again every step.
_POOLED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def time_trainer(model: str, root: Path, steps: int) -> list[float]:
    settings = synthetic.full_rows(model, "causal_lm", root, ROWS, LENGTH)
    settings |= {"Training.steps": steps, "Training.log_every": 1, "Run.output_dir": f"{root}/run-{model}"}
    measured(command(settings))
    return [ROWS / line["examples_per_second"] for line in json_lines(root / f"run-{model}/metrics.jsonl")]


def time_peer(model: str, root: Path, steps: int, experts: str) -> list[float]:
    arguments = map(str, (synthetic.model(model, root), ROWS, LENGTH, steps, experts))
    finished = measured([sys.executable, "-m", "benchmarks.families.peer", *arguments], **_POOLED)
    return json.loads(finished.lines[-1][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--steps", type=int, default=4, help="how many to time, after one that warms up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for model in options.models:
            ours = time_trainer(model, Path(folder), 1 + options.steps)[1:]
            print(f"{model}: {spread(ours)} s a step", flush=True)
            for experts in PEERS[model]:
                theirs = time_peer(model, Path(folder), 1 + options.steps, experts)[1:]
                ratio = statistics.median(theirs) / statistics.median(ours)
                print(f"  transformers, {experts}: {spread(theirs)} s; our speed {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
