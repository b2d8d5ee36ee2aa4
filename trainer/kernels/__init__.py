"""Our GPU kernels. In each folder, triton.py is the kernel, and call.py calls it and gives its gradient.

Only the compiler's own process imports a triton.py, so the trainer runs without Triton.

XLA's call passes nothing but pointers: operands first, then results. A pointer that a variant does not
need is None. The number of tokens is read from memory, so one compiled kernel serves every batch shape.
"""

ATTENTION = "attention"
NORM = "norm"
ACTIVATION = "activation"
LOSS = "loss"
KERNELS = (ATTENTION, NORM, ACTIVATION, LOSS)

# Triton has no tensor-core products for cards before the A100.
LEAST_CAPABILITY = 80
# The shared memory that a program may use, by compute capability. All other cards allow 99 KiB.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_LEAST_SHARED_KIB = 99


def shared_memory_bytes(capability: int) -> int:
    return 1024 * _SHARED_KIB.get(capability, _LEAST_SHARED_KIB)


def has_little_shared_memory(capability: int) -> bool:
    return capability not in _SHARED_KIB


class KernelError(Exception):
    """A kernel cannot handle a call, so the caller must fall back to plain TensorFlow."""

    def __init__(self, kernel: str, reason: str) -> None:
        super().__init__(reason)
        self.kernel = kernel
