"""Cards and TPUs to plan for, with their makers' nominal memory and dense half-precision peak."""

import re
from typing import NamedTuple


class Device(NamedTuple):
    kind: str
    memory_gib: float
    peak_tflops: float
    capability: int = 0  # a GPU's; 90 for compute capability 9.0

    @property
    def usable_gib(self) -> float:
        """The memory left after an allowance for the driver, the runtime and the compiled programs."""
        return self.memory_gib - 1


# A TPU v2 or v3 replica is one of a chip's two cores; later ones are a chip.
DEVICES = {
    "T4": Device("GPU", 15, 65, 75),
    "L4": Device("GPU", 22, 121, 89),
    "A10": Device("GPU", 22, 125, 86),
    "V100": Device("GPU", 16, 125, 70),
    "RTX 3060": Device("GPU", 12, 25.5, 86),
    "RTX 3090": Device("GPU", 24, 71, 86),
    "RTX 4090": Device("GPU", 24, 165, 89),
    "A100": Device("GPU", 40, 312, 80),
    "A100 80GB": Device("GPU", 80, 312, 80),
    "H100": Device("GPU", 79, 989, 90),
    "H200": Device("GPU", 140, 989, 90),
    "TPU v2": Device("TPU", 8, 22.5),
    "TPU v3": Device("TPU", 16, 61.5),
    "TPU v4": Device("TPU", 32, 275),
    "TPU v5e": Device("TPU", 16, 197),
    "TPU v5p": Device("TPU", 95, 459),
    "TPU v6e": Device("TPU", 32, 918),
}


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower())) - {"tpu"}


def known_name(name: str) -> str | None:
    """The entry that a name such as "NVIDIA A100-SXM4-80GB" or "tpu-v3" stands for."""
    matches = [known for known in DEVICES if _words(known) <= _words(name)]
    return max(matches, key=len, default=None)
