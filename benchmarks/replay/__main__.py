"""Runs an exported step with JAX alone: checks it against the CPU, then times it. Prints a line of JSON.

python -m benchmarks.replay FOLDER

This is JAX's build of XLA, without TensorFlow's runtime and without an all-reduce.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jaxlib import xla_client

from benchmarks.replay.compile import parsed, peak_bytes
from benchmarks.replay.folder import INPUTS, initial_value, read_manifest, read_program
from benchmarks.support.step_check import MOST_OVERFLOWS, check_agreement
from benchmarks.support.top_kernels import PROFILED_STEPS, Event, top_kernels


def compiled_programs(folder: Path, kept: Path) -> dict[str, Any]:
    """A program for each shape of the step. They are compiled side by side, unless `kept` has them."""
    device = jax.devices()[0]
    devices = xla_client.DeviceList((device,))
    options = backend.get_compile_options(1, 1)
    kept.mkdir(parents=True, exist_ok=True)

    def program(name: str) -> Any:
        if (kept / name).exists():
            return device.client.deserialize_executable((kept / name).read_bytes(), devices, options)
        executable = device.client.compile_and_load(parsed(read_program(folder, name)), devices, options)
        (kept / name).write_bytes(device.client.serialize_executable(executable))
        return executable

    names = sorted({step["program"] for step in read_manifest(folder)["steps"]})
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(program, names), strict=True))


class Replay:
    def __init__(self, folder: Path, programs: dict[str, Any]) -> None:
        self.manifest = read_manifest(folder)
        self.programs = programs

        def placed(variable: dict[str, Any]) -> Any:
            return jax.device_put(initial_value(variable, self.manifest["seed"]).astype(variable["dtype"]))

        variables = self.manifest["variables"]
        with ThreadPoolExecutor() as pool:
            self.state = dict(zip(variables, pool.map(placed, variables.values()), strict=True))
        with np.load(folder / INPUTS) as stored:
            self.inputs = dict(stored)

    def step(self, step: dict[str, Any]) -> Any:
        """A row of figures. Returns once the step is queued."""
        names = self.manifest["programs"][step["program"]]
        self.state["batch"] = jax.device_put(self.inputs[str(step["step"])])
        results = self.programs[step["program"]].execute([self.state[name] for name in names["arguments"]])
        self.state.update(zip(names["results"], results, strict=True))
        return results[0]

    def first_step(self) -> dict[str, float]:
        columns = self.manifest["columns"]
        for _ in range(MOST_OVERFLOWS):
            row = np.asarray(self.step(self.manifest["steps"][0]))
            if np.isfinite(row[columns["grad_norm"]]):
                break
        return {"loss": float(row[columns["losses"]].sum()), "grad_norm": float(row[columns["grad_norm"]])}

    def examples_per_second(self, steps: list[dict[str, Any]]) -> float:
        started = time.perf_counter()
        jax.block_until_ready([self.step(step) for step in steps])
        return sum(step["examples"] for step in steps) / (time.perf_counter() - started)

    def profiled(self, steps: list[dict[str, Any]], folder: Path) -> Iterator[Event]:
        with jax.profiler.trace(folder):
            self.examples_per_second(steps)
        for plane in jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb")))).planes:
            for line in plane.lines:
                for event in line.events:
                    is_xla_op = "hlo_op" in dict(event.stats)
                    yield Event(plane.name, line.name, event.name, event.duration_ns, is_xla_op)


def measure(replay: Replay, scratch: Path) -> dict[str, Any]:
    found: dict[str, Any] = replay.first_step()
    check_agreement(found, replay.manifest["expected"])
    steps = replay.manifest["steps"]
    replay.examples_per_second(steps)  # every shape's first call is slow
    found["examples_per_second"] = replay.examples_per_second(steps)
    device = jax.devices()[0]
    assigned = peak_bytes(replay.manifest, replay.programs)
    found["peak_bytes"] = (device.memory_stats() or {}).get("peak_bytes_in_use", assigned)
    profiled = steps[:PROFILED_STEPS]
    found["kernels"] = top_kernels(replay.profiled(profiled, scratch / "profile"), len(profiled))
    return found | {"device": device.device_kind}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--compiled", type=Path, help="keeps the compiled programs for a later run")
    parser.add_argument("--compile-only", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)  # the count of updates is int64
    with tempfile.TemporaryDirectory() as scratch:
        programs = compiled_programs(options.folder, options.compiled or Path(scratch, "programs"))
        if not options.compile_only:
            print(json.dumps(measure(Replay(options.folder, programs), Path(scratch))))


if __name__ == "__main__":
    main()
