"""SmolLM2 learns to answer sums with GRPO: python -m benchmarks.generation.grpo"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

from benchmarks.support.product import command, json_lines, measured

RECIPE = "--gin_file=gin/recipes/smollm2_grpo.gin"
HELD_OUT = 128
_SYSTEM = {"role": "system", "content": "You add numbers."}  # The template's own is five times as long.


def write_sums(folder: Path) -> dict[str, str]:
    """No held-out pair of numbers is trained on, in either order."""
    pairs = list(itertools.combinations(range(2, 40), 2))
    random.Random(0).shuffle(pairs)
    files = {}
    for split, chosen in (("eval", pairs[:HELD_OUT]), ("train", pairs[HELD_OUT:])):
        rows = (
            {"prompt": [_SYSTEM, {"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
            for a, b in chosen
        )
        files[f"Data.{split}"] = str(folder / f"{split}.jsonl")
        Path(files[f"Data.{split}"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        settings = write_sums(root) | {
            "Generation.max_new_tokens": 16,
            "Training.batch_size": 4,
            "Training.steps": steps,
            "Training.log_every": 5,
            "Training.eval_every": 10,
        }
        measured(command(settings | {"Run.output_dir": f"{root}/before"}, RECIPE, "--mode=eval"))
        finished = measured(command(settings | {"Run.output_dir": f"{root}/run"}, RECIPE))
        before = json.loads((root / "before/eval.json").read_text())
        lines = json_lines(root / "run/metrics.jsonl")
    print("".join(line for _, line in finished.lines))
    print("| Step | Held-out reward | Tokens in a completion | Share that was cut |\n|---|---|---|---|")
    start = {"step": 0} | {f"eval_{name}": value for name, value in before.items()}
    for line in [start, *(line for line in lines if "eval_reward" in line)]:
        print(
            f"| {line['step']} | {line['eval_reward']:.3f} | {line['eval_completion_length']:.1f} "
            f"| {line['eval_truncated_share']:.2f} |"
        )
    print(f"{steps} steps took {finished.seconds:.0f} s in all, with a peak of {finished.peak_gb:.1f} GB.")


if __name__ == "__main__":
    main()
