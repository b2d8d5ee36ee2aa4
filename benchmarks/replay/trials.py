"""Runs the kernels' exported trials with JAX alone, and compares their results with the CPU's.

python -m benchmarks.replay.trials FOLDER
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jaxlib import xla_client

from benchmarks.replay.compile import parsed
from benchmarks.replay.folder import read_manifest, read_program


def relative_errors(folder: Path, name: str, trial: dict[str, Any]) -> dict[str, float]:
    device = jax.devices()[0]
    devices = xla_client.DeviceList((device,))
    module = parsed(read_program(folder, name))
    program = device.client.compile_and_load(module, devices, backend.get_compile_options(1, 1))
    with np.load(folder / f"{name}.npz") as stored:
        arguments = [
            jax.device_put(stored[f"given/{argument}"].astype(dtype))
            for argument, dtype in trial["arguments"].items()
        ]
        errors = {}
        for result, found in zip(trial["results"], program.execute(arguments), strict=True):
            wanted = stored[f"expected/{result}"]
            errors[result] = float(np.linalg.norm(np.asarray(found) - wanted) / np.linalg.norm(wanted))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print(f"The largest relative error of each trial on {jax.devices()[0].device_kind}:")
    failed = []
    for name, trial in read_manifest(folder).items():
        errors = relative_errors(folder, name, trial)
        print(f"  {name:24} {np.max(list(errors.values())):.1e}, of {trial['tolerance']:.0e} allowed")
        failed += [f"{name}: {result}" for result, error in errors.items() if not error < trial["tolerance"]]
    sys.exit(f"These results are wrong: {'; '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
