"""Reads an exported step. Needs only NumPy. The folder holds no weights: they are drawn from the seed."""

import json
import lzma
import sys
import types
import zlib
from pathlib import Path
from typing import Any

import numpy as np

MANIFEST = "manifest.json"
INPUTS = "inputs.npz"
PROGRAM_SUFFIX = ".mlir.xz"


def read_manifest(folder: Path) -> dict[str, Any]:
    return json.loads((folder / MANIFEST).read_text())


def read_program(folder: Path, name: str) -> str:
    return lzma.decompress((folder / f"{name}{PROGRAM_SUFFIX}").read_bytes()).decode()


def _quantized_bytes(values: np.ndarray) -> np.ndarray:
    """The trainer's quantiser needs only NumPy, so it is imported without the package's other libraries."""
    package = types.ModuleType("trainer")
    package.__path__ = [str(Path(__file__).parents[2] / "trainer")]
    sys.modules.setdefault("trainer", package)
    from trainer.layers.quantization.nf4 import quantize

    return quantize(values).packed


def initial_value(variable: dict[str, Any], seed: int) -> np.ndarray:
    """A flat buffer's weights are drawn as the product draws new ones. A buffer of bytes holds 4-bit ones."""
    is_packed = variable["dtype"] == "uint8"
    value = np.full(variable["shape"], variable["fill"], np.uint8 if is_packed else np.float32)
    for weight in variable["weights"]:
        generator = np.random.default_rng([seed, zlib.crc32(weight["path"].encode())])
        drawn = weight["mean"] + weight["std"] * generator.standard_normal(weight["size"], dtype=np.float32)
        if is_packed:
            drawn = _quantized_bytes(drawn)
        value.reshape(-1)[weight["offset"] : weight["offset"] + drawn.size] = drawn
    return value
