"""SmolLM2 learns Dolly's answers with LoRA and with QLoRA: python -m benchmarks.qlora.learning DATA_FOLDER

The folder holds dolly/dolly_1000.jsonl, whose rows have a `prompt` and an `output`.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support.product import command, json_lines, measured

RECIPE = "--gin_file=gin/recipes/chat_qlora.gin"
HELD_OUT = 64
_MOST_CHARACTERS = 800  # Longer rows would be cut.
_WARM_UP_STEPS = 2


def write_data(dolly: Path, folder: Path) -> dict[str, str]:
    rows = [row for row in json_lines(dolly) if len(row["prompt"] + row["output"]) <= _MOST_CHARACTERS]
    files = {}
    for split, chosen in (("eval", rows[:HELD_OUT]), ("train", rows[HELD_OUT:])):
        files[f"Data.{split}"] = str(folder / f"{split}.jsonl")
        Path(files[f"Data.{split}"]).write_text("".join(json.dumps(row) + "\n" for row in chosen))
    return files


def held_out_loss(settings: dict[str, Any], folder: Path) -> float:
    measured(command(settings | {"Run.output_dir": str(folder)}, RECIPE, "--mode=eval"))
    return json.loads((folder / "eval.json").read_text())["loss"]


def row(name: str, settings: dict[str, Any], folder: Path) -> str:
    before = held_out_loss(settings, folder / "before")
    run = folder / "run"
    finished = measured(command(settings | {"Run.output_dir": str(run)}, RECIPE))
    after = json.loads((run / "eval.json").read_text())["loss"]
    exported = held_out_loss(settings | {"Model.name": str(run / "model")}, folder / "export")
    lines = json_lines(run / "metrics.jsonl")[_WARM_UP_STEPS:]
    speed = statistics.median(line["tokens_per_second"] for line in lines)
    return f"| {name} | {before:.4f} | {after:.4f} | {exported:.4f} | {speed:.0f} | {finished.peak_gb:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    print("| Method | Held-out loss before | After | Of the export | Tokens a second | Peak GB |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as root:
        settings = write_data(options.data / "dolly/dolly_1000.jsonl", Path(root)) | {
            "Model.name": options.model,
            "Data.max_length": 320,
            "Training.steps": options.steps,
            "Training.log_every": 1,
            "Training.eval_every": options.steps,
        }
        for name, quantization in (("LoRA", None), ("QLoRA", "nf4")):
            print(row(name, settings | {"Model.quantization": quantization}, Path(root, name)), flush=True)


if __name__ == "__main__":
    main()
