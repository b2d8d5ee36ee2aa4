"""Runs the product as a user does, in a process of its own, and measures it from outside."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# TensorFlow pools its memory. Without these, glibc has PyTorch fault its pages in again and again.
POOLED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_gb: float
    lines: list[tuple[float, str]]  # what it printed, and when

    def first(self, start: str) -> float:
        return next(seconds for seconds, line in self.lines if line.startswith(start))


def measured(arguments: list[str], **environment: str) -> Finished:
    started = time.perf_counter()
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        lines = [(time.perf_counter() - started, line) for line in process.stdout or ()]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(arguments)}")
    return Finished(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, lines)


def command(settings: dict[str, Any], *flags: str) -> list[str]:
    bindings = [f"--gin_param={name}={value!r}" for name, value in settings.items()]
    return [sys.executable, "-m", "trainer", *flags, *bindings]


def checked_out(commit: str, folder: Path) -> dict[str, str]:
    """Unpacks a commit. Returns the environment in which `trainer` and `tests` are that commit's.

    The tests come too, because tests/mock_cuda patches the trainer by module paths that differ by commit.
    """
    archive = folder / "commit.tar"
    subprocess.run(
        ["git", "archive", "--output", str(archive), commit, "trainer", "gin", "tests"], check=True
    )
    shutil.unpack_archive(archive, folder / "commit")
    # PYTHONSAFEPATH keeps the working folder, which holds this tree, off the import path.
    return {"PYTHONPATH": str(folder / "commit"), "PYTHONSAFEPATH": "1"}


def json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
