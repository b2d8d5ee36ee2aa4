"""Each host's peak memory while it saves, resumes and exports under FSDP: python -m benchmarks.checkpoints

Two worker processes on this machine stand for two hosts. It needs Linux, and about 12 GB of memory.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support.workers import run_workers

GIB = 2**30
WORKERS = 2
FOLDERS = ("shared", "chief-only")
PHASES = ("loading", "saving", "resuming", "exporting")


def run_job(settings: dict[str, Any], outputs: list[Path]) -> list[dict[str, Any]]:
    worker = [sys.executable, "-m", "benchmarks.checkpoints.worker"]
    commands = [[*worker, json.dumps(settings | {"Run.output_dir": str(output)})] for output in outputs]
    # oneDNN's allocator keeps what is freed, so a phase could use that memory without a rise in the peak.
    return run_workers(commands, TF_ENABLE_ONEDNN_OPTS="0")


def measure(model: str, root: Path, is_shared: bool) -> tuple[list[dict[str, Any]], int]:
    """Each worker's figures, and the size of the largest exported file."""
    data = root / "train.jsonl"
    data.write_text("".join(json.dumps({"text": f"Twice {n} is {2 * n}."}) + "\n" for n in range(8)))
    settings = {
        "Run.task": "causal_lm",
        "Model.name": model,
        "Data.train": str(data),
        "Data.max_length": 32,
        "Training.batch_size": WORKERS,
        "Training.steps": 1,
        "Hardware.sharding": "full",
        "Hardware.cpu_replicas": 1,
        "Hardware.xla": False,
    }
    outputs = [root / ("run" if is_shared or rank == 0 else "elsewhere") for rank in range(WORKERS)]
    trained = run_job(settings, outputs)
    largest_file = max(file.stat().st_size for file in outputs[0].glob("model/*.safetensors"))
    # A finished run resumes when it is asked for another type of export.
    resumed = run_job(settings | {"Export.dtype": "bfloat16"}, outputs)
    pairs = zip(trained, resumed, strict=True)
    return [first | {"resuming": second["resuming"]} for first, second in pairs], largest_file


def print_rows(folder: str, workers: list[dict[str, Any]], largest_file: int) -> bool:
    """Returns whether every phase stayed within both the bound and the plan."""
    is_within = True
    for phase in PHASES:
        for rank, figures in enumerate(workers):
            sizes, found = figures["sizes"], figures[phase]
            bound = sizes["share"] + max(sizes["largest_tensor"], largest_file) + 2 * GIB
            cells = (found["peak"], found["added"], sizes["host_bytes"], bound, sizes["share"], found["read"])
            print(f"| {folder} | {phase} | {rank} | {' | '.join(f'{size / GIB:.2f}' for size in cells)} |")
            is_within &= found["added"] <= min(bound, sizes["host_bytes"])
    return is_within


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--folders", nargs="+", default=FOLDERS, choices=FOLDERS)
    options = parser.parse_args()
    print("Sizes are in GiB. The peak includes the process and its device's state, which is in the same RAM.")
    print("| Folder | Phase | Worker | Peak | Added by the phase | host_bytes | Bound | Own share | Read |")
    print("|---" * 9 + "|")
    is_within = True
    for folder in options.folders:
        with tempfile.TemporaryDirectory() as root:
            is_within &= print_rows(folder, *measure(options.model, Path(root), folder == "shared"))
    if not is_within:
        raise SystemExit("A phase took more memory than the bound or the plan allows.")


if __name__ == "__main__":
    main()
