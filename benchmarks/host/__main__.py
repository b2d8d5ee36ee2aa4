"""The host's time for a step, on mock cards: python -m benchmarks.host DATA_FOLDER --baseline COMMIT

No kernel runs on a mock card, so a step takes as long as the host needs to prepare and launch it.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers

from benchmarks.support.product import checked_out, command, spread
from tests.mock_cuda import build

TOKENIZER = "google/bert_uncased_L-2_H-128_A-2"
WARM_UP_STEPS = 100
TIMED_STEPS = 600
WINDOW_STEPS = 50
MOCK = {"MOCK_CUDA_MIB": "4000", "MOCK_CUDA_MOVE_LIMIT": "4096"}  # a real card would do the large copies


class Timing(NamedTuple):
    """Milliseconds a step."""

    clock: float
    cpu: float  # of all the process's threads


def job(data: Path, root: Path) -> dict[str, Any]:
    """BERT-base's depth and vocabulary at a width of 128. The host's work does not grow with the width."""
    transformers.AutoConfig.from_pretrained(TOKENIZER, num_hidden_layers=12).save_pretrained(root / "model")
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(root / "model")
    return {
        "Run.task": "classification",
        "Model.name": str(root / "model"),
        "Model.random_weights": True,
        "Data.train": str(data / "sst2/train.tsv"),
        "Training.batch_size": 32,
        "Training.steps": WARM_UP_STEPS + TIMED_STEPS,
        "Training.steps_per_call": 1,
        "Hardware.static_shapes": True,
    }


def _cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # Linux's id for the CPU clock of another process


def time_steps(settings: dict[str, Any], cards: int, **environment: str) -> Timing:
    """From outside, between the run's log lines, so input and logging count too.

    It takes the median window, since a rare step that needs two micro-batches is compiled when it comes.
    """
    variables = os.environ | MOCK | {"MOCK_CUDA_CARDS": str(cards)} | environment
    readings = []
    with tempfile.TemporaryDirectory() as folder:
        flags = command(settings | {"Run.output_dir": folder})[3:]
        arguments = [sys.executable, "-m", "tests.mock_cuda.patched_trainer", *flags]
        variables |= build.environment(variables)
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=variables) as process:
            for line in process.stdout or ():
                logged = re.match(r"step (\d+)/", line)
                if logged and int(logged[1]) >= WARM_UP_STEPS and int(logged[1]) % WINDOW_STEPS == 0:
                    readings.append((time.perf_counter(), _cpu_seconds(process.pid)))
    if process.returncode:
        raise SystemExit(f"Failed: {' '.join(arguments)}")
    return Timing(*np.median(np.diff(readings, axis=0), axis=0) * 1000 / WINDOW_STEPS)


def report(title: str, cards: int, timings: list[Timing], baseline: list[Timing]) -> None:
    line = f"{title:9} {cards} card(s): {spread([each.clock for each in timings])} ms by the clock, "
    line += f"{statistics.median(each.cpu for each in timings) / cards:.2f} ms of CPU a card"
    if baseline:
        ratios = [ours.clock / theirs.clock for ours, theirs in zip(timings, baseline, strict=True)]
        line += f"; {spread(ratios)}x the baseline's time"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/train.tsv")
    parser.add_argument("--cards", type=int, nargs="+", default=[1, 2, 8])
    parser.add_argument(
        "--baseline", help="a revision of this repository, which runs with its own mock patches"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = job(options.data, Path(folder))
        earlier = checked_out(options.baseline, Path(folder)) if options.baseline else None
        for cards in options.cards:
            ours, baseline = [], []
            for _ in range(options.rounds):
                ours.append(time_steps(settings, cards))
                if earlier:
                    baseline.append(time_steps(settings, cards, **earlier))
            if baseline:
                report(options.baseline, cards, baseline, [])
            report("this tree", cards, ours, baseline)


if __name__ == "__main__":
    main()
