"""Writes the kernels' trials as StableHLO, with inputs and the CPU's results, for benchmarks.replay.trials.

python -m benchmarks.replay.export_trials FOLDER --capability 90
"""

import argparse
import json
import lzma
from pathlib import Path

import numpy as np

from trainer.runtime.environment import prepare

prepare()

import tensorflow as tf  # noqa: E402

from benchmarks.replay.export import portable  # noqa: E402
from benchmarks.replay.folder import MANIFEST, PROGRAM_SUFFIX  # noqa: E402
from trainer.kernels import KERNELS  # noqa: E402
from trainer.kernels.launch import XlaLauncher  # noqa: E402
from trainer.layers.operations import PLAIN, Operations  # noqa: E402
from trainer.planning.kernels import trials  # noqa: E402


def export_trial(
    trial: trials.Trial, operations: Operations, precision: str, path: Path
) -> dict[str, object]:
    """A program's arguments and results come in the order of their names."""
    given = trials.drawn_inputs(trial, precision)
    function = tf.function(
        lambda inputs: trials.results(trial, operations, inputs), jit_compile=True, autograph=False
    )
    text, _ = portable(function.experimental_get_compiler_ir(given)(stage="stablehlo"))
    path.with_name(path.name + PROGRAM_SUFFIX).write_bytes(lzma.compress(text.encode()))
    wide = {name: tf.cast(each, tf.float32) for name, each in given.items()}
    expected = trials.results(trial, PLAIN, wide)
    arrays = {f"given/{name}": each for name, each in wide.items()}
    arrays |= {f"expected/{name}": each for name, each in expected.items()}
    np.savez_compressed(path, **arrays)
    return {
        "arguments": {name: given[name].dtype.name for name in sorted(given)},
        "results": sorted(expected),
        "tolerance": trials.TOLERANCE[precision],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--capability", type=int, help="80 for an A100, 90 for an H100; none for no kernel")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    operations = Operations(XlaLauncher(options.capability), KERNELS) if options.capability else PLAIN
    manifest = {}
    for precision in ("float16", "bfloat16"):
        for kernel, kernel_trials in trials.start_up_trials().items():
            for number, trial in enumerate(kernel_trials, 1):
                name = f"{kernel}-{number}-{precision}"
                manifest[name] = export_trial(trial, operations, precision, options.folder / name)
    (options.folder / MANIFEST).write_text(json.dumps(manifest))


if __name__ == "__main__":
    main()
