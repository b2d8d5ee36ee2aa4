"""What is attached to this machine, found without TensorFlow and without the network."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

from trainer.config import Hardware

PCI_DEVICES = Path("/sys/bus/pci/devices")
# The driver's files, on Linux and under WSL2. A container has them only when it was given a card.
NVIDIA_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))
NVIDIA_DRIVER = Path("/proc/driver/nvidia")

_USABLE_MEMORY = 0.8  # The rest is for TensorFlow itself, and for inputs and checkpoints in flight.
_GOOGLE = "0x1ae0"
_NVIDIA = "0x10de"
_TPU_GENERATIONS = {
    "0x0027": "v2/v3",  # They share an id.
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}
# Google supports no TensorFlow on these, and they are newer than the libtpu that links with it.
_UNSUPPORTED_TPUS = ("7x",)


def _pci_ids(vendor: str) -> list[str]:
    try:
        return [
            path.with_name("device").read_text().strip()
            for path in PCI_DEVICES.glob("*/vendor")
            if path.read_text().strip() == vendor
        ]
    except OSError:
        return []


def local_tpu() -> str | None:
    """The generation of this machine's TPU chips, such as "v4"."""
    return next((_TPU_GENERATIONS[id_] for id_ in _pci_ids(_GOOGLE) if id_ in _TPU_GENERATIONS), None)


def unsupported_tpu() -> str | None:
    """A message for the user if TensorFlow does not support this machine's TPU, or else None."""
    generation = local_tpu()
    if generation not in _UNSUPPORTED_TPUS:
        return None
    return f"This machine has a TPU{generation}, which TensorFlow does not support; v2 to v6e are supported."


def libtpu() -> Path | None:
    """The library that drives local chips, found without loading it."""
    package = importlib.util.find_spec("libtpu")
    if package is None or package.origin is None:
        return None
    return Path(package.origin).with_name("libtpu.so")


def pod_name(hardware: Hardware) -> str | None:
    """The name or grpc:// address of a TPU that is reached over the network."""
    name = hardware.tpu_name or os.environ.get("TPU_NAME")
    return name if name and name != "local" else None


def wants_tpu(hardware: Hardware) -> bool:
    if hardware.strategy != "auto":
        return hardware.strategy == "tpu"
    if hardware.cpu_replicas:
        return False
    return bool(hardware.tpu_name or (has_tpu_build() and (pod_name(hardware) or local_tpu())))


def package_version(name: str) -> str | None:
    """None if the package is not installed. It is not imported."""
    return next((each.version for each in importlib.metadata.distributions(name=name)), None)


def has_tpu_build() -> bool:
    """Plain TensorFlow has no TPU kernels; the tensorflow-tpu package has."""
    return package_version("tensorflow-tpu") is not None


def has_cuda_driver() -> bool:
    """Loading the driver's library, as TensorFlow will, touches no card."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def gpu_models() -> frozenset[str]:
    """Each model of NVIDIA card on this machine, with its driver's version."""
    driver = " ".join(_read_lines_starting(NVIDIA_DRIVER / "version", "NVRM"))
    cards = NVIDIA_DRIVER.glob("gpus/*/information")
    if models := {f"{model} {driver}" for card in cards for model in _read_lines_starting(card, "Model:")}:
        return frozenset(models)
    # WSL2 and some container sandboxes lack those files. This command can take seconds, so it comes last.
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return frozenset()
    return frozenset(listed.stdout.splitlines())


def usable_memory() -> int:
    """The bytes of this host's memory that a job on the CPU may plan for."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            total = min(total, int(Path(limit).read_text()))
    return int(total * _USABLE_MEMORY)


def cpu_features() -> set[str]:
    return _read_lines_starting(Path("/proc/cpuinfo"), "flags")


def _read_lines_starting(file: Path, start: str) -> set[str]:
    try:
        return {line for line in file.read_text().splitlines() if line.startswith(start)}
    except OSError:
        return set()


def idle_accelerator_warning() -> str | None:
    """Tells a job that runs on the CPU about an accelerator that it cannot use, and how to fix that."""
    if unsupported := unsupported_tpu():
        return f"{unsupported} The job runs on the CPU."
    if generation := local_tpu():
        if has_tpu_build():
            return None
        return (
            f"This machine has a TPU {generation}, but this TensorFlow has no TPU kernels, so the job "
            "runs on the CPU. Install the TPU build with docker/setup-tpu.sh."
        )
    if has_tpu_build():
        return (
            "This is TensorFlow's TPU build, but this machine has no TPU, so the job runs on the CPU. "
            "To drive a pod, set Hardware.tpu_name."
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if any(path.exists() for path in NVIDIA_FILES):
        return (
            "This machine has a GPU that TensorFlow cannot use, so the job runs on the CPU. Check that "
            "nvidia-smi lists the card, and install the CUDA libraries: pip install '.[gpu]'."
        )
    if _pci_ids(_NVIDIA):
        return (
            "This machine has an NVIDIA card but no access to its driver, so the job runs on the CPU. "
            "Install the driver or, in a container, pass the card in (docker run --gpus all)."
        )
    return None
