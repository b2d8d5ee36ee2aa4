"""Greedy generation beside transformers, on this CPU: python -m benchmarks.generation DATA_FOLDER

The folder holds dolly/dolly_1000.jsonl, whose rows have an `instruction`.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.generation.writers import WRITERS
from benchmarks.support.product import json_lines, measured, spread

_MOST_CHARACTERS = 80  # Prompts of similar lengths keep transformers' padding small.
# TensorFlow pools its memory. Without these, glibc has PyTorch fault its pages in again for every token.
_POOLED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def time_writer(writer: str, job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.json")
        path.write_text(json.dumps(job))
        command = [sys.executable, "-m", "benchmarks.generation.writers", writer, str(path)]
        finished = measured(command, **({} if writer == "trainer" else _POOLED))
    return json.loads(finished.lines[-1][1])


def compare(job: dict[str, Any], peers: list[str]) -> None:
    print(f"{len(job['prompts'])} x {job['new_tokens']} tokens: median (range) of {job['calls']} calls")
    ours = time_writer("trainer", job)
    print(f"  {'trainer':13} {spread(ours['seconds'])} s, first call {ours['first']:.1f} s", flush=True)
    for peer in peers:
        theirs = time_writer(peer, job)
        ratio = statistics.median(theirs["seconds"]) / statistics.median(ours["seconds"])
        equal = sum(one == other for one, other in zip(ours["texts"], theirs["texts"], strict=True))
        print(
            f"  {peer:13} {spread(theirs['seconds'])} s, first call {theirs['first']:.1f} s; "
            f"our speed {ratio:.2f}x; {equal} equal answers",
            flush=True,
        )


def main() -> None:
    peers = [name for name in WRITERS if name != "trainer"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--peers", nargs="*", default=peers, choices=peers)
    parser.add_argument("--calls", type=int, default=3)
    options = parser.parse_args()
    rows = json_lines(options.data / "dolly/dolly_1000.jsonl")
    prompts = [row["instruction"] for row in rows if len(row["instruction"]) <= _MOST_CHARACTERS]
    for count in options.prompts:
        job = {"model": options.model, "new_tokens": 128, "calls": options.calls, "prompts": prompts[:count]}
        compare(job, options.peers)


if __name__ == "__main__":
    main()
