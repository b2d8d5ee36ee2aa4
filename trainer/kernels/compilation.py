"""Compiles kernels and caches the results. Triton runs in a child process, so its crashes end no run."""

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.kernels import KernelError
from trainer.runtime import machine
from trainer.storage import atomic_cache

COMPILER = [sys.executable, "-m", "trainer.kernels.compiler"]
COMPILER_SECONDS = 120


@dataclass(frozen=True)
class Variant:
    """Everything that a compiled kernel depends on, besides the sources and Triton's version."""

    kernel: str
    function: str
    pointers: dict[str, str]  # Triton's name for each one's type
    constants: dict[str, Any]
    warps: int
    stages: int
    capability: int


@dataclass(frozen=True)
class Binary:
    name: str
    ptx: str
    shared_bytes: int
    scratch_pointers: int  # extra arguments that Triton appends; our kernels never use them


@functools.cache
def toolchain() -> str:
    """A hash of Triton's version and the kernels' sources, for cache keys."""
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"\0".join([str(machine.package_version("triton")).encode(), *sources])).hexdigest()


def run_child(command: list[str], variables: dict[str, str], seconds: float) -> Any:
    """Runs a Python process that imports this very package, and returns the JSON that it prints last."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    try:
        child = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise ChildProcessError(f"did not end within {seconds:g} s") from None
    except OSError as error:
        raise ChildProcessError(f"could not start ({error})") from error
    if child.returncode or not child.stdout:
        ending = f"was ended by signal {-child.returncode}" if child.returncode < 0 else "failed"
        lines = child.stderr.strip().splitlines() or ["no message"]
        raise ChildProcessError(f"{ending} ({lines[-1][:300]})")
    return json.loads(child.stdout.splitlines()[-1])


def _record_path(key: str) -> Path:
    return atomic_cache.path_for(storage.cache_folder() / "kernels", key).with_suffix(".record")


def read_record(key: str) -> Any:
    """Returns None if the record is absent or damaged. A lost record is simply computed again."""
    return atomic_cache.read_record(_record_path(key))


def write_record(key: str, record: Any) -> None:
    with contextlib.suppress(OSError):
        atomic_cache.write_record(_record_path(key), record)


def compiled(variant: Variant) -> Binary:
    return _compiled(variant.kernel, json.dumps(asdict(variant)))


@functools.cache
def _compiled(kernel: str, request: str) -> Binary:
    key = f"{toolchain()} {request}"
    record = read_record(key)
    if record is None:
        record = _run_compiler(kernel, request)
        write_record(key, record)
    return Binary(**record)


def _run_compiler(kernel: str, request: str) -> dict[str, Any]:
    # Triton's own cache would go to the home folder, which a container's user may lack.
    triton = {"TRITON_CACHE_DIR": str(storage.cache_folder() / "triton"), "TRITON_INTERPRET": "0"}
    try:
        return run_child([*COMPILER, request], triton, COMPILER_SECONDS)
    except ChildProcessError as error:
        raise KernelError(kernel, f"compiling it {error}") from error
