"""Compiles one variant to PTX, and prints it as JSON. Needs Triton, but neither TensorFlow nor a GPU."""

import importlib
import json
import re
import sys
from dataclasses import asdict

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from trainer.kernels import shared_memory_bytes
from trainer.kernels.compilation import Binary, Variant, toolchain

_ALIGNMENT = 16  # bytes; XLA's buffers have at least this
_TENSOR_MEMORY_COLUMNS = 512  # of a B200, where products accumulate


def _ptx_version(capability: int) -> int:
    """The oldest PTX version for the card, since ptxas and the driver refuse one newer than their own.

    Every CUDA 12 reads 8.0. Blackwell cards came with CUDA 12.8 (8.7), and their later kinds with 12.9 (8.8).
    """
    if capability <= 90:
        return 80
    return 87 if capability in (100, 101, 120) else 88


def _without_debug_lines(ptx: str) -> str:
    """Strips comments and line numbers, which are most of the text. A step holds a copy for each call."""
    code = re.split(r"\.section\s+\.debug", ptx)[0]
    lines = (line.partition("//")[0].strip() for line in code.splitlines())
    return "\n".join(line for line in lines if line and not re.match(r"\.(loc|file)\s", line)) + "\n"


def compile_variant(variant: Variant) -> Binary:
    function = getattr(importlib.import_module(f"trainer.kernels.{variant.kernel}.triton"), variant.function)
    names = function.arg_names
    if [name for name in names if name in variant.pointers] != list(variant.pointers):
        raise ValueError(f"XLA passes pointers by position, so they must come in the order of {names}")
    signature = {
        name: f"*{variant.pointers[name]}" if name in variant.pointers else "constexpr" for name in names
    }
    aligned = {(names.index(name),): [["tt.divisibility", _ALIGNMENT]] for name in variant.pointers}
    options = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "ptx_version": _ptx_version(variant.capability),
    }
    built = triton.compile(
        ASTSource(function, signature, variant.constants, aligned),
        target=GPUTarget("cuda", variant.capability, 32),
        options=options,
    )
    if built.metadata.shared > shared_memory_bytes(variant.capability):
        raise ValueError(f"it needs {built.metadata.shared} bytes of shared memory, more than the card has")
    if (built.metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise ValueError("it needs more tensor memory than the card has")
    if built.metadata.global_scratch_size:
        raise ValueError("it needs scratch memory, which XLA's call does not give")

    # Give each kernel a distinct name, so that a profile tells them apart.
    name = f"{variant.kernel}_{variant.function}"
    ptx = re.sub(rf"\b{built.metadata.name}(?=\(|_param_)", name, _without_debug_lines(built.asm["ptx"]))
    parameters = set(re.findall(rf"\b{name}_param_\d+", ptx))
    return Binary(name, ptx, built.metadata.shared, len(parameters) - len(variant.pointers))


if __name__ == "__main__":
    # For its cache's keys, Triton would hash its own library of 500 MB for each kernel.
    triton.runtime.cache.triton_key = toolchain
    print(json.dumps(asdict(compile_variant(Variant(**json.loads(sys.argv[1]))))))
