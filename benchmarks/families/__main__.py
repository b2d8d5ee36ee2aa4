"""A step of 4,096 tokens, with experts and with Gated DeltaNet, on this CPU: python -m benchmarks.families"""

import argparse
import tempfile

from benchmarks.support.turns import OURS, summarise, take_turns

# For each model, the ways in which transformers can run its experts.
PEERS = {"narrow-qwen3": [], "narrow-qwen3-moe": ["grouped_mm", "eager"], "narrow-qwen3.5": ["default"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--steps", type=int, default=15, help="how many to time, after one that warms up")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for model in options.models:
            libraries = [OURS, *PEERS[model]]
            modules = {name: ["benchmarks.families.steps", name, model, folder] for name in libraries}
            turns = take_turns(modules, options.steps)
            print(model, *(summarise(turns, name) for name in libraries), sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
