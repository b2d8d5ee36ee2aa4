"""Runs an exported step with JAX alone: checks it against the CPU, then times it. Prints a line of JSON.

python -m benchmarks.replay FOLDER

This is JAX's build of XLA, without TensorFlow's runtime and without an all-reduce.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jaxlib import xla_client

from benchmarks.replay_compile import parsed, peak_bytes
from benchmarks.step_check import MOST_OVERFLOWS, TOLERANCE, check_agreement

Arrays = dict[str, Any]


class Replay:
    def __init__(self, folder: Path) -> None:
        self.manifest, self.device = json.loads((folder / "manifest.json").read_text()), jax.devices()[0]
        devices, options = xla_client.DeviceList((self.device,)), backend.get_compile_options(1, 1)
        self.programs = {
            name: self.device.client.compile_and_load(parsed(folder / f"{name}.mlir"), devices, options)
            for name in self.manifest["programs"]
            if name != "evaluation"
        }
        self.add = jax.jit(lambda total, more: jax.tree.map(jax.numpy.add, total, more), donate_argnums=0)
        with np.load(folder / "arrays.npz") as stored:
            self.state = {
                name: jax.device_put((stored[name] if name in stored else np.zeros(shape)).astype(dtype))
                for name, (shape, dtype) in self.manifest["variables"].items()
            }
            self.inputs: dict[tuple[int, int], Arrays] = {}
            for name in stored.keys() - self.state.keys():
                step, index, field = name.split("/", 2)
                self.inputs.setdefault((int(step), int(index)), {})[field] = stored[name]

    def call(self, program: str, given: Arrays) -> Arrays:
        names, known = self.manifest["programs"][program], self.state | given
        results = self.programs[program].execute([known[name] for name in names["arguments"]])
        return dict(zip(names["results"], results, strict=True))

    def step(self, step: dict[str, Any]) -> Arrays:
        total: Arrays = {}
        for index in range(step["micro_batches"]):
            batch = jax.device_put(self.inputs[step["step"], index])
            part = self.call(step["program"], batch)
            total = self.add(total, part) if total else part
        updated = self.call("update", batch | total)
        self.state |= {name: value for name, value in updated.items() if name in self.state}
        losses = [value for name, value in total.items() if name.startswith("losses/")]
        return {"losses": losses, "grad_norm": updated["grad_norm"]}

    def first_step(self) -> dict[str, float]:
        for _ in range(MOST_OVERFLOWS):
            figures = self.step(self.manifest["steps"][0])
            if np.isfinite(figures["grad_norm"]):
                break
        return {"loss": sum(map(float, figures["losses"])), "grad_norm": float(figures["grad_norm"])}

    def examples_per_second(self) -> float:
        steps, started = self.manifest["steps"], time.perf_counter()
        jax.block_until_ready([self.step(step) for step in steps])
        return sum(step["examples"] for step in steps) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tolerance", type=float, default=TOLERANCE)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)  # the count of updates is int64
    replay = Replay(options.folder)
    found = replay.first_step()
    check_agreement(found, replay.manifest["expected"], options.tolerance)
    replay.examples_per_second()  # every shape's first call is slow
    result = {"examples_per_second": replay.examples_per_second(), "device": replay.device.device_kind}
    allocated = (replay.device.memory_stats() or {}).get("peak_bytes_in_use")
    stats = {name: program.get_compiled_memory_stats() for name, program in replay.programs.items()}
    print(json.dumps(result | found | {"peak_bytes": allocated or peak_bytes(replay.manifest, stats)}))


if __name__ == "__main__":
    main()
