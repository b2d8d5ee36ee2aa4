"""Compiles exported steps for a TPU or GPU that is not there, with JAX alone. Prints a line of JSON each.

python -m benchmarks.replay.compile {tpu,gpu} FOLDER...
"""

import argparse
import json
import math
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.replay.folder import read_manifest, read_program

# libtpu would otherwise ask the metadata address which TPU it is on.
_TPU = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_ACCELERATOR_TYPE": "v5litepod-4"}
_GPU_FLAGS = (
    # The machine code is never run, and optimising it changes no buffer.
    "--xla_backend_optimization_level=0",
    "--xla_gpu_disable_gpuasm_optimizations=true",
)
_GPU = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "XLA_FLAGS": " ".join(_GPU_FLAGS)}
_BYTES = {"uint8": 1, "float16": 2, "bfloat16": 2, "int64": 8}

# An H100 SXM, as XLA's GpuTargetConfigProto.
_H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 memory_bandwidth: 3352320000000 device_memory_size: 84978434048
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
"""


def parsed(text: str) -> Any:
    from jax.interpreters import mlir

    with mlir.make_ir_context():
        return mlir.ir.Module.parse(text)


def absent_device(kind: str) -> Any:
    os.environ.update({"JAX_PLATFORMS": "cpu"} | (_TPU if kind == "tpu" else _GPU))
    from jax.experimental import topologies

    if kind == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    return topologies.get_topology_desc("", "cuda", target_config=_H100, topology="1x1x1").devices[0]


def peak_bytes(manifest: dict[str, Any], programs: dict[str, Any]) -> int:
    """Weights and moments, and the most that any of the compiled programs needs beside them."""
    sizes = {
        name: math.prod(each["shape"]) * _BYTES.get(each["dtype"], 4)
        for name, each in manifest["variables"].items()
    }
    needs = []
    for name, program in programs.items():
        stats = program.get_compiled_memory_stats()
        held = sum(sizes.get(argument, 0) for argument in manifest["programs"][name]["arguments"])
        fresh = stats.output_size_in_bytes - stats.alias_size_in_bytes
        needs.append(stats.argument_size_in_bytes - held + fresh + stats.temp_size_in_bytes)
    return sum(sizes.values()) + max(needs)


def compile_folder(folder: Path, device: Any, skipped: list[str]) -> dict[str, Any]:
    from jax.extend import backend
    from jaxlib import xla_client

    manifest, started = read_manifest(folder), time.perf_counter()
    devices, options = xla_client.DeviceList((device,)), backend.get_compile_options(1, 1)
    programs = {
        name: device.client.compile(parsed(read_program(folder, name)), devices, options)
        for name in manifest["programs"]
        if name not in skipped
    }
    return {
        "name": folder.name,
        "device": device.device_kind,
        "programs": list(programs),
        "seconds": round(time.perf_counter() - started, 1),
        "peak_bytes": peak_bytes(manifest, programs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["tpu", "gpu"])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--skip", nargs="*", default=[], help="programs to leave out")
    options = parser.parse_args()
    device = absent_device(options.kind)
    for folder in options.folders:
        print(json.dumps(compile_folder(folder, device, options.skip)), flush=True)


if __name__ == "__main__":
    main()
