"""The product and PyTorch in turn on the same examples, on this GPU: python -m benchmarks.gpu DATA_FOLDER

Where the GPU's host has no TensorFlow, run with --folder and --prepare-only on a machine that has,
copy the folder, and run there with --folder alone: the exported step is then replayed with JAX.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.gpu_cases import CASES, USUAL, Case

REPLAY_NOTE = "replayed with JAX's XLA, without TensorFlow's runtime"


def output_of(python: str, module: str, *arguments: object, **environment: str) -> str:
    """Each side has a process, and so the card, to itself."""
    command = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)
    if finished.returncode:
        raise RuntimeError(f"this failed: {' '.join(command)}")
    return finished.stdout


def figures_of(python: str, module: str, *arguments: object) -> dict[str, Any]:
    return json.loads(output_of(python, module, *arguments).splitlines()[-1])


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(name: str, case: Case, folder: Path, options: argparse.Namespace) -> None:
    tolerance = f"--tolerance={case.tolerance}"
    product = (
        (options.jax_python, "replay", folder, tolerance)
        if options.replay
        else (sys.executable, "gpu_product", "run", name, folder)
    )
    peers = [
        peer for peer in options.peers if peer != "grouped" or not case.length
    ]  # full rows are one length
    sides = {"trainer": product} | {
        f"PyTorch, {peer}": (sys.executable, "gpu_peer", folder, peer) for peer in peers
    }
    rounds = [{side: figures_of(*command) for side, command in sides.items()} for _ in range(options.rounds)]
    ours, expected = rounds[0]["trainer"], json.loads((folder / "job.json").read_text())["expected"]
    print(f"{name} on {ours['device']}{f', {REPLAY_NOTE}' * options.replay}: median (range) of {len(rounds)}")
    print(
        "  step 1: "
        + ", ".join(f"{key} {ours[key]:.4f} (CPU {value:.4f})" for key, value in expected.items())
    )
    for side in sides:
        speeds = [each[side]["examples_per_second"] for each in rounds]
        peak = max(each[side]["peak_bytes"] for each in rounds) / 2**30
        line = f"  {side:18} {spread(speeds)} examples/s on {rounds[0][side]['device']}, peak {peak:.2f} GiB"
        for figure, title in (("examples_per_second", "speed"), ("peak_bytes", "memory")) * (
            side != "trainer"
        ):
            line += (
                f"; our {title} {spread([each['trainer'][figure] / each[side][figure] for each in rounds])}x"
            )
        print(line + f"; the aim is {case.aim}x" * (side == "PyTorch, best" and bool(case.aim)), flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, help="holds sst2/train.tsv and banking77/train.csv")
    parser.add_argument("--cases", nargs="+", default=USUAL, choices=list(CASES), metavar="CASE")
    parser.add_argument("--peers", nargs="*", default=["best", "defaults", "grouped"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the prepared cases, and reuses those it has")
    parser.add_argument("--prepare-only", action="store_true")
    parser.add_argument("--replay", action="store_true", default=not importlib.util.find_spec("tensorflow"))
    parser.add_argument("--jax-python", default=sys.executable, help="the Python for replays")
    options = parser.parse_args()
    if options.prepare_only and not options.folder:
        parser.error("--prepare-only needs --folder")
    return options


def main() -> None:
    options, failed = parse_options(), []
    for name in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.folder or Path(scratch)).resolve() / name
            try:
                if not (folder / "job.json").exists():
                    data = [f"--data={options.data.resolve()}"] if options.data else []
                    output_of(
                        sys.executable, "gpu_product", "prepare", name, folder, *data, CUDA_VISIBLE_DEVICES=""
                    )
                if not options.prepare_only:
                    compare(name, CASES[name], folder, options)
            except RuntimeError as error:  # the other cases may still run
                print(f"{name}: {error}", flush=True)
                failed.append(name)
    sys.exit(f"No figures for {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
