"""The memory formula beside what XLA's GPU compiler assigns to the product's step. Needs no GPU.

python -m benchmarks.memory --jax-python PYTHON_WITH_JAX_CUDA
"""

import argparse
import importlib
import json
import multiprocessing
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support import synthetic


class Case(NamedTuple):
    model: str
    task: str
    rows: int
    length: int
    settings: dict[str, Any] = {}
    kernels: bool = False

    def job(self, root: Path) -> dict[str, Any]:
        usual = {"Hardware.precision": "float16", "Hardware.xla": True, "Hardware.memory_gb": 80}
        rows = synthetic.full_rows(self.model, self.task, root, self.rows, self.length)
        return rows | usual | {"Model.recompute": False} | self.settings


RECOMPUTED = {"Model.recompute": True}
CASES = {
    "bert-base": Case("bert-base", "classification", 32, 512),
    # The formula was not fitted to the compiler's figures for these.
    "bert-large-recomputed": Case("bert-large", "classification", 32, 512, RECOMPUTED),
    "bert-small": Case("bert-small", "classification", 24, 384),
    "bert-small-float32": Case("bert-small", "classification", 64, 96, {"Hardware.precision": "float32"}),
    "bert-small-masked": Case("bert-small", "masked_lm", 48, 192),
    "bert-base-kernels": Case("bert-base", "classification", 32, 512, kernels=True),
    "gpt2-kernels": Case("gpt2", "causal_lm", 16, 1024, kernels=True),
    "llama-small-kernels": Case("llama-small", "causal_lm", 16, 1024, kernels=True),
    "bert-small-masked-kernels": Case("bert-small", "masked_lm", 48, 192, kernels=True),
    "bert-small-recomputed-kernels": Case("bert-small", "classification", 64, 512, RECOMPUTED, kernels=True),
}
H100 = 90  # its compute capability


def write_programs(case: Case, root: Path, name: str) -> int:
    """Returns the formula's figure."""
    from benchmarks.replay.export import export
    from benchmarks.support import sessions

    session = sessions.open_session(sessions.bindings(case.job(root)))
    if case.kernels:
        sessions.use_kernels(session, H100)
    export(session, root / name)
    return session.plan.footprint.total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax-python", required=True, help="a Python that has jax[cuda12]")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    options = parser.parse_args()
    for name in options.cases:
        # A process for each, so that one model is in memory at a time.
        with tempfile.TemporaryDirectory() as root:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                formula = pool.apply(write_programs, (CASES[name], Path(root), name))
            command = [options.jax_python, "-m", "benchmarks.replay.compile", "gpu", f"{root}/{name}"]
            printed = subprocess.check_output(command)
        peak = json.loads(printed)["peak_bytes"]
        print(
            f"{name}: formula {formula / 2**30:.2f} GiB, compiler {peak / 2**30:.2f}",
            f"({formula / peak - 1:+.0%})",
        )


if __name__ == "__main__":
    # A spawned process cannot find the functions of a package's __main__ except under its full name.
    importlib.import_module("benchmarks.memory.__main__").main()
