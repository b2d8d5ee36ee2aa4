"""Each level of sharding on worker processes of this machine: peak tensor memory, the plan's, and time.

python -m benchmarks.sharding DATA_FOLDER
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.support.sessions import bindings, open_session
from benchmarks.support.workers import run_workers

import tensorflow as tf  # isort: skip

MIB = 2**20
STEPS = 4
JOBS: dict[str, tuple[str, str, str]] = {
    "bert": ("google-bert/bert-base-uncased", "classification", "sst2/dev.tsv"),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", "causal_lm", "wikitext2/wiki.valid.raw"),
}
LAYOUTS: dict[str, dict[str, Any]] = {
    "none": {"Hardware.sharding": "none"},
    "none, recomputed": {"Hardware.sharding": "none", "Model.recompute": True},
    "optimizer": {"Hardware.sharding": "optimizer"},
    "full": {"Hardware.sharding": "full"},
}


def work(settings: dict[str, Any]) -> dict[str, float]:
    """One worker. Its peak covers loading, the steps and reading the state for a checkpoint."""
    session = open_session(bindings(settings))
    seconds = []
    for prepared in session.calls(range(step, step + 1) for step in range(1, STEPS + 1)):
        started = time.perf_counter()
        (figures,) = session.runner(prepared.call).read_metrics()
        seconds.append(time.perf_counter() - started)
    session.train_state.sharded_state_dict()
    return {
        "peak": tf.config.experimental.get_memory_info("CPU:0")["peak"] / MIB,
        "plan": session.plan.footprint.total / MIB,
        "seconds": statistics.median(seconds[1:]),
        "loss": float(sum(figures.losses.values())),
    }


def measure(settings: dict[str, Any], workers: int) -> dict[str, float]:
    """The largest of each figure among the workers."""
    command = [sys.executable, "-m", "benchmarks.sharding", "--work", json.dumps(settings)]
    found = run_workers([command] * workers)
    return {name: max(each[name] for each in found) for name in found[0]}


def settings_of(job: str, data: Path, workers: int) -> dict[str, Any]:
    model, task, file = JOBS[job]
    return {
        "Run.task": task,
        "Model.name": model,
        "Data.train": str(data / file),
        "Data.max_length": 128,
        "Training.batch_size": 2 * workers,
        "Training.steps": STEPS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder that docs/verification.md describes")
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=list(JOBS))
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=list(LAYOUTS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        print(json.dumps(work(options.work)))
        return
    print("| Job | Level | Peak, MiB | Plan, MiB | Plan's error | Seconds a step | Last loss |")
    print("|---" * 7 + "|")
    for job in options.jobs:
        for layout in options.layouts:
            found = measure(
                settings_of(job, options.data, options.workers) | LAYOUTS[layout], options.workers
            )
            error = found["plan"] / found["peak"] - 1
            cells = f"{found['peak']:.0f} | {found['plan']:.0f} | {error:+.0%} | {found['seconds']:.1f}"
            print(f"| {job} | {layout} | {cells} | {found['loss']:.5f} |", flush=True)


if __name__ == "__main__":
    main()
