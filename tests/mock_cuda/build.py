"""Builds the mock, and gives the environment in which a process sees mock cards."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"
BUILD = SOURCES.parents[2] / "build" / "mock_cuda"

# These two hold CUDA's headers, and the ptxas and libdevice that XLA compiles with.
CUDA_VERSION = "12.9"
WHEELS = ("nvidia-cuda-nvcc-cu12", "nvidia-cuda-runtime-cu12")
TOOLKIT = BUILD / f"cuda-{CUDA_VERSION}"
NVCC = TOOLKIT / "nvidia" / "cuda_nvcc"
RUNTIME = TOOLKIT / "nvidia" / "cuda_runtime"

# All are links to one file, so that the loader maps it once and they share its state.
SONAMES = (
    "libcuda.so.1",
    "libcudart.so.12",
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcudnn.so.9",
    "libcufft.so.11",
    "libcusolver.so.11",
    "libcusparse.so.12",
    "libnccl.so.2",
    "libnvidia-ml.so.1",
)
NVML_ERROR_NOT_SUPPORTED = 3

# The last two only save compile time, since what autotuning would choose means nothing here.
DEFAULT_XLA_FLAGS = {
    "--xla_gpu_cuda_data_dir": f'"{NVCC}"',
    "--xla_gpu_autotune_level": "0",
    "--xla_gpu_enable_triton_gemm": "false",
}


class BuildError(Exception):
    """The mock cannot be built on this machine."""


def environment(base: Mapping[str, str] | None = None) -> dict[str, str]:
    """The variables to add to `base`, by default os.environ, for a new process to see mock cards."""
    base = os.environ if base is None else base
    library = build()
    own_flags = base.get("XLA_FLAGS", "")
    flags = [f"{name}={value}" for name, value in DEFAULT_XLA_FLAGS.items() if name not in own_flags]
    # The trainer's XLA cache folder does not depend on a mock card's capability, and one that the user
    # names depends on nothing. This prefix of each entry's name keeps programs apart in any folder.
    capability = base.get("MOCK_CUDA_CAPABILITY") or "90"
    cache_prefix = f"--tf_xla_persistent_cache_prefix=mock_cuda_sm{capability}"
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(library), base.get("LD_LIBRARY_PATH")])),
        "XLA_FLAGS": " ".join([*flags, own_flags]).strip(),
        "TF_XLA_FLAGS": f"{base.get('TF_XLA_FLAGS', '')} {cache_prefix}".strip(),
        "MOCK_CUDA_PTXAS": str(NVCC / "bin" / "ptxas"),
        "MOCK_CUDA_CUBINS": str(library / "cubins"),
    }


def build() -> Path:
    """The folder of the mock's libraries, which are built if need be. Processes may ask at once."""
    library = BUILD / f"lib-{_build_key()}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists() and not shutil.which("gcc"):
            raise BuildError("The mock of CUDA is built with gcc, which is not on PATH. Install gcc.")
        _make_once(TOOLKIT, _fetch_toolkit)
        _make_once(library, _compile_library)
    return library


def _build_key() -> str:
    digest = hashlib.sha256(importlib.metadata.version("tensorflow").encode())
    for source in [Path(__file__), *sorted(SOURCES.glob("*.[ch]"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _make_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """The folder appears by a rename, so an interrupted build is never taken for a finished one."""
    if folder.exists():
        return
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        staged = Path(scratch) / folder.name
        staged.mkdir()
        fill(staged)
        staged.rename(folder)


def _fetch_toolkit(folder: Path) -> None:
    requirements = [f"{wheel}=={CUDA_VERSION}.*" for wheel in WHEELS]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    _run("fetch CUDA's headers and ptxas", [*pip, "--target", folder, *requirements])


def _compile_library(folder: Path) -> None:
    # The stubs are compiled apart and unoptimised, since there are thousands of them.
    stubs = folder / "stubs.o"
    (folder / "stubs.c").write_text(_stub_source())
    _run("compile the stubs", ["gcc", "-c", "-fPIC", f"-I{SOURCES}", folder / "stubs.c", "-o", stubs])

    compiling = ["-O2", "-g", "-Wall", "-fPIC", f"-I{RUNTIME / 'include'}", f"-I{NVCC / 'include'}"]
    # The mock's calls must reach its own functions, not TensorFlow's forwarders of the same names.
    # It is never unloaded, because its callback thread does not end.
    linking = ["-shared", "-pthread", "-Wl,-Bsymbolic", "-Wl,-z,nodelete"]
    sources = sorted(SOURCES.glob("*.c"))
    _run("compile the mock", ["gcc", *compiling, *linking, *sources, stubs, "-o", folder / "libmockcuda.so"])
    for soname in SONAMES:
        (folder / soname).symlink_to("libmockcuda.so")
    (folder / "cubins").mkdir()


def _stub_source() -> str:
    """A weak definition of every entry point that TensorFlow knows, which those in csrc/ override."""
    tensorflow = Path(importlib.util.find_spec("tensorflow").origin).parent
    listings = tensorflow / "include" / "xla" / "tsl" / "cuda"
    names = {name for path in listings.glob("*.inc") for name in re.findall(r'"(\w+)"', path.read_text())}
    if not names:
        raise BuildError(f"This TensorFlow lists no CUDA entry points in {listings}.")
    lines = ['#include "counters.h"']
    for name in sorted(names):
        result = NVML_ERROR_NOT_SUPPORTED if name.startswith("nvml") else 0
        lines.append(f'__attribute__((weak)) int {name}(void) {{ ADD("stub:{name}", 1); return {result}; }}')
    return "\n".join(lines) + "\n"


def _run(purpose: str, command: list[str | Path]) -> None:
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if finished.returncode:
        raise BuildError(f"Could not {purpose}:\n{finished.stderr.strip()}")
