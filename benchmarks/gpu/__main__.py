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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import CASES, USUAL
from benchmarks.gpu.job import JOB_FILE, read_job
from benchmarks.support.product import spread

OURS = "trainer"
REPLAY_NOTE = "replayed with JAX's XLA, without TensorFlow's runtime"
# Processes that compile side by side must each leave the card's memory to the others.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
Figures = dict[str, Any]


class SideFailed(Exception):
    pass


def output_of(command: list[str], **environment: str) -> str:
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)
    if finished.returncode:
        raise SideFailed(f"this failed: {' '.join(command)}")
    return finished.stdout


@dataclass(frozen=True)
class Benchmark:
    options: argparse.Namespace
    folder: Path
    scratch: Path  # for what the compilers keep, which is large and serves this card only

    def prepare(self, name: str) -> None:
        if (self.folder / name / JOB_FILE).exists():
            return
        command = [sys.executable, "-m", "benchmarks.gpu.product", "prepare", name, str(self.folder / name)]
        command.append(f"--capability={self.options.capability}")
        if self.options.data:
            command.append(f"--data={self.options.data.resolve()}")
        output_of(command, CUDA_VISIBLE_DEVICES="")

    def commands(self, name: str) -> dict[str, list[str]]:
        """For each side of a case."""
        folder = str(self.folder / name)
        ours = [sys.executable, "-m", "benchmarks.gpu.product", "run", name, folder]
        if self.options.replay:
            ours = [self.options.jax_python, "-m", "benchmarks.replay", folder]
            ours.append(f"--compiled={self.scratch / name}")
        peers = CASES[name].peers if self.options.peers is None else self.options.peers
        peer = [sys.executable, "-m", "benchmarks.gpu.peer", folder]
        return {OURS: ours} | {f"PyTorch, {variant}": [*peer, variant] for variant in peers}

    def caches(self) -> dict[str, str]:
        return {
            "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "inductor"),
            "TRAINER_CACHE": str(self.scratch / "trainer"),
        }

    def compile_side_by_side(self, names: list[str]) -> None:
        """Fills the compilers' caches. A failure is let pass: the side compiles again when it is timed."""
        environment = os.environ | self.caches() | _SHARING
        with ThreadPoolExecutor(self.options.jobs) as pool:
            for name in names:
                for command in self.commands(name).values():
                    pool.submit(subprocess.run, [*command, "--compile-only"], env=environment)

    def time_alone(self, name: str) -> list[dict[str, Figures]]:
        """Each side has a process, and so the card, to itself."""

        def figures_of(command: list[str]) -> Figures:
            return json.loads(output_of(command, **self.caches()).splitlines()[-1])

        return [
            {side: figures_of(command) for side, command in self.commands(name).items()}
            for _ in range(self.options.rounds)
        ]


def ratios(rounds: list[dict[str, Figures]], side: str, figure: str) -> list[float]:
    return [each[OURS][figure] / each[side][figure] for each in rounds]


def report(name: str, rounds: list[dict[str, Figures]], expected: Figures, replayed: bool) -> list[str]:
    ours = rounds[0][OURS]
    where = f"{ours['device']}, {REPLAY_NOTE}" if replayed else ours["device"]
    agreement = ", ".join(f"{key} {ours[key]:.4f} (CPU {value:.4f})" for key, value in expected.items())
    lines = [f"{name} on {where}: median (range) of {len(rounds)}", f"  step 1: {agreement or 'not checked'}"]
    speeds = {side: [each[side]["examples_per_second"] for each in rounds] for side in rounds[0]}
    for side, values in speeds.items():
        peak = max(each[side]["peak_bytes"] for each in rounds) / 2**30
        device = rounds[0][side]["device"]
        lines.append(f"  {side:18} {spread(values)} examples/s on {device}, peak {peak:.2f} GiB")
    if peers := [side for side in speeds if side != OURS]:
        fastest = max(peers, key=lambda side: statistics.median(speeds[side]))
        speed = spread(ratios(rounds, fastest, "examples_per_second"))
        memory = spread(ratios(rounds, fastest, "peak_bytes"))
        aim = f"; the aim is {CASES[name].aim}x" if CASES[name].aim else ""
        lines.append(f"  against the fastest ({fastest}): speed {speed}x, memory {memory}x{aim}")
    lines.append("  our top kernels, in ms and launches a step:")
    lines += [
        f"    {each['milliseconds']:8.3f} {each['launches']:6.0f}  {each['name']}" for each in ours["kernels"]
    ]
    return lines


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, help="holds sst2/train.tsv and banking77/train.csv")
    parser.add_argument("--cases", nargs="+", default=USUAL, choices=list(CASES), metavar="CASE")
    parser.add_argument("--peers", nargs="*", help="masked, unmasked, grouped or eager")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=min(6, os.cpu_count() or 1), help="compilations at once")
    parser.add_argument("--folder", type=Path, help="keeps the prepared cases, and reuses those it has")
    parser.add_argument("--prepare-only", action="store_true")
    parser.add_argument("--capability", type=int, default=90, help="of a replay's card: 80 for an A100")
    parser.add_argument("--replay", action="store_true", default=not importlib.util.find_spec("tensorflow"))
    parser.add_argument("--jax-python", default=sys.executable, help="the Python for replays")
    options = parser.parse_args()
    if options.prepare_only and not options.folder:
        parser.error("--prepare-only needs --folder")
    return options


def run(benchmark: Benchmark) -> list[str]:
    """Returns the cases that failed. One failure does not stop the others."""
    options = benchmark.options
    failed = []
    for name in options.cases:
        try:
            benchmark.prepare(name)
        except SideFailed as error:
            print(f"{name}: {error}", flush=True)
            failed.append(name)
    if options.prepare_only:
        return failed
    prepared = [name for name in options.cases if name not in failed]
    benchmark.compile_side_by_side(prepared)
    for name in prepared:
        try:
            expected = read_job(benchmark.folder / name)["expected"]
            print("\n".join(report(name, benchmark.time_alone(name), expected, options.replay)), flush=True)
        except SideFailed as error:
            print(f"{name}: {error}", flush=True)
            failed.append(name)
    return failed


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch, "cases")
        failed = run(Benchmark(options, folder.resolve(), Path(scratch)))
    sys.exit(f"No figures for {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
