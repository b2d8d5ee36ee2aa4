"""Greedy generation beside transformers, on this CPU: python -m benchmarks.generation DATA_FOLDER

The folder holds dolly/dolly_1000.jsonl, whose rows have an `instruction`.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.generation.writers import WRITERS
from benchmarks.support.product import json_lines
from benchmarks.support.turns import OURS, summarise, take_turns

_MOST_CHARACTERS = 80  # Prompts of similar lengths keep transformers' padding small.


def compare(job: dict[str, Any], peers: list[str], rounds: int) -> None:
    print(f"{len(job['prompts'])} x {job['new_tokens']} tokens: median (range) of {rounds} rounds")
    writers = {name: ["benchmarks.generation.writers", name, json.dumps(job)] for name in [OURS, *peers]}
    turns = take_turns(writers, rounds)
    print(f"  {summarise(turns, OURS)}")
    for peer in peers:
        answers = zip(turns[OURS][-1].result, turns[peer][-1].result, strict=True)
        equal = sum(ours == theirs for ours, theirs in answers)
        print(f"  {summarise(turns, peer)}; {equal} equal answers", flush=True)


def main() -> None:
    peers = [name for name in WRITERS if name != OURS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--peers", nargs="*", default=peers, choices=peers)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rows = json_lines(options.data / "dolly/dolly_1000.jsonl")
    prompts = [row["instruction"] for row in rows if len(row["instruction"]) <= _MOST_CHARACTERS]
    for count in options.prompts:
        job = {"model": options.model, "new_tokens": 128, "prompts": prompts[:count]}
        compare(job, options.peers, options.rounds)


if __name__ == "__main__":
    main()
