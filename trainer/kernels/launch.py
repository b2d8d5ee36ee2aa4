"""One launch of a kernel, and how it becomes a call inside an XLA program."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from trainer.kernels import KernelError, has_little_shared_memory
from trainer.kernels.compilation import Binary, Variant, compiled
from trainer.tracing.functions import in_xla_context

PTX_CALL = "__gpu$xla.gpu.ptx"
_WARP_THREADS = 32
_MOST_CELLS = 2**31  # the kernels' offsets are 32-bit
# No kernel uses its scratch buffer. But XLA would place a smaller one inside the step's metrics output, whose
# address changes, and would then update every kernel's CUDA graph node at each step.
_SCRATCH_BYTES = 512
_TRITON_TYPES = {
    tf.float16: "fp16",
    tf.bfloat16: "bf16",
    tf.float32: "fp32",
    tf.int32: "i32",
    tf.uint32: "u32",
}


@dataclass(frozen=True)
class Launch:
    """`operands` and then `results` are the kernel's pointer arguments, in order. None omits one."""

    kernel: str
    function: str
    operands: dict[str, tf.Tensor | None]
    results: dict[str, tf.TensorSpec | None]
    constants: dict[str, Any]
    grid: tuple[int, int]
    warps: int = 4
    stages: int = 1
    small_tiles: dict[str, int] = field(default_factory=dict)  # overrides if shared memory is small

    @property
    def given(self) -> dict[str, tf.Tensor]:
        return {name: operand for name, operand in self.operands.items() if operand is not None}

    @property
    def wanted(self) -> dict[str, tf.TensorSpec]:
        return {name: result for name, result in self.results.items() if result is not None}

    def variant(self, capability: int) -> Variant:
        pointers = {name: _TRITON_TYPES[each.dtype] for name, each in (self.given | self.wanted).items()}
        left_out = {name: None for name in self.operands | self.results if name not in pointers}
        constants = self.constants | left_out
        if has_little_shared_memory(capability):
            constants |= self.small_tiles
        return Variant(self.kernel, self.function, pointers, constants, self.warps, self.stages, capability)


Launcher = Callable[[Launch], dict[str, tf.Tensor]]


def tiles(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_from(size: int) -> int:
    """Triton's block sizes must be powers of two."""
    return 1 << (size - 1).bit_length()


def known_shape(kernel: str, tensor: tf.Tensor) -> list[int]:
    """XLA's custom call has a fixed grid, so a kernel needs its shapes while the step is traced."""
    if not tensor.shape.is_fully_defined():
        raise KernelError(kernel, f"the shape {tensor.shape} is not known while the step is traced")
    return tensor.shape.as_list()


def like(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype)


@dataclass(frozen=True)
class XlaLauncher:
    """Emits XLA's PTX call, for cards of one compute capability."""

    capability: int

    def __call__(self, launch: Launch) -> dict[str, tf.Tensor]:
        for each in (launch.given | launch.wanted).values():
            if math.prod(each.shape) >= _MOST_CELLS:
                raise KernelError(launch.kernel, f"an array of shape {each.shape} is too large for it")
        binary = compiled(launch.variant(self.capability))
        scratch = [tf.TensorSpec([_SCRATCH_BYTES], tf.uint8)] * binary.scratch_pointers
        specs = [*launch.wanted.values(), *scratch]

        def call(*operands: tf.Tensor) -> list[tf.Tensor]:
            return xla.custom_call_v2(PTX_CALL, list(operands), specs, _call_settings(launch, binary))

        # The custom call exists only in XLA, and under FSDP the code outside the blocks is not compiled.
        run = call if in_xla_context() else tf.function(call, jit_compile=True, autograph=False)
        return dict(zip(launch.wanted, run(*launch.given.values()), strict=False))


def _call_settings(launch: Launch, binary: Binary) -> str:
    """XLA reads these as an MLIR dictionary, whose strings escape a character by its code."""
    ptx = re.sub(r'[\n\t"\\]', lambda found: f"\\{ord(found[0]):02X}", binary.ptx)
    settings = {
        "name": f'"{binary.name}"',
        "kernel_type": '"ptx"',
        "kernel_data": f'"{ptx}"',
        "grid_x": launch.grid[0],
        "grid_y": launch.grid[1],
        "grid_z": 1,
        "block_x": _WARP_THREADS * launch.warps,
        "block_y": 1,
        "block_z": 1,
        "shared_mem_bytes": binary.shared_bytes,
    }
    return "{" + ", ".join(f"{name} = {value}" for name, value in settings.items()) + "}"
