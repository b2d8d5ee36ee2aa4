"""The embedding task's memory by batch size, and its speed beside sentence-transformers', on this CPU.

python -m benchmarks.embedding DATA_FOLDER
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support import pairs
from benchmarks.support.product import POOLED, command, json_lines, measured, spread

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MICRO_BATCH_ROWS = 8
STEPS = {64: (2, 8), 1024: (1, 2)}  # by batch size: of warm-up, and timed
PEERS = {64: ("plain", "cached"), 1024: ("cached",)}  # the plain loss holds all of a step's activations


def settings_of(file: str, batch_size: int, rows: int | None) -> dict[str, Any]:
    warm_up, timed = STEPS[batch_size]
    return {
        "Run.task": "embedding",
        "Model.name": MODEL,
        "Data.train": file,
        "Training.batch_size": batch_size,
        "Training.micro_batch_size": rows,
        "Training.steps": warm_up + timed,
        "Training.log_every": warm_up,
    }


def run_product(file: str, batch_size: int, rows: int | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        finished = measured(command(settings_of(file, batch_size, rows) | {"Run.output_dir": folder}))
        timed = json_lines(Path(folder, "metrics.jsonl"))[1:]
    speed = statistics.harmonic_mean([line["examples_per_second"] for line in timed])
    return {"pairs_per_second": speed, "peak_gb": finished.peak_gb}


def run_peer(file: str, batch_size: int, variant: str) -> dict[str, float]:
    job = [MODEL, file, variant, batch_size, *STEPS[batch_size]]
    finished = measured([sys.executable, "-m", "benchmarks.embedding.peer", json.dumps(job)], **POOLED)
    return {"pairs_per_second": float(finished.lines[-1][1]), "peak_gb": finished.peak_gb}


def tensor_peak(file: str, batch_size: int) -> float:
    """In MiB, in a process of its own."""
    settings = json.dumps(settings_of(file, batch_size, MICRO_BATCH_ROWS))
    return json.loads(
        measured([sys.executable, "-m", "benchmarks.sharding", "--work", settings]).lines[-1][1]
    )["peak"]


def memory(file: str) -> None:
    figures = {
        "tensors, MiB": [tensor_peak(file, size) for size in STEPS],
        "the process, GB": [run_product(file, size, MICRO_BATCH_ROWS)["peak_gb"] for size in STEPS],
    }
    for name, (small, large) in figures.items():
        print(
            f"Peak of {name}: {small:.2f} at batch 64, {large:.2f} at 1,024: {large / small:.2f}x", flush=True
        )


def speed(file: str, batch_size: int, rounds: int) -> None:
    results: dict[str, list[dict[str, float]]] = {}
    for _ in range(rounds):
        results.setdefault("trainer", []).append(
            run_product(file, batch_size, None if batch_size == 64 else 16)
        )
        for variant in PEERS[batch_size]:
            results.setdefault(variant, []).append(run_peer(file, batch_size, variant))
    for name, runs in results.items():
        speeds = [run["pairs_per_second"] for run in runs]
        ratios = [
            ours["pairs_per_second"] / theirs for ours, theirs in zip(results["trainer"], speeds, strict=True)
        ]
        peaks = spread([run["peak_gb"] for run in runs])
        figures = f"{spread(speeds)} pairs/s, peak {peaks} GB; our speed {spread(ratios)}x"
        print(f"Batch {batch_size}, {name}: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mrpc/train.tsv and ASSET's validation files")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = pairs.written(Path(folder, "pairs.jsonl"), pairs.paraphrases(options.data))
        memory(file)
        for batch_size in STEPS if options.rounds else ():
            speed(file, batch_size, options.rounds)


if __name__ == "__main__":
    main()
