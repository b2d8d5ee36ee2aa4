"""Turns on XLA's persistent compilation cache through TF_XLA_FLAGS, which TensorFlow reads only once."""

import atexit
import contextlib
import hashlib
import importlib.metadata
import logging
import os
import re
from pathlib import Path
from typing import IO

from trainer import storage
from trainer.config import Hardware
from trainer.errors import UserError
from trainer.runtime import compilation_cache, machine

logger = logging.getLogger("trainer")

_DIRECTORY = "--tf_xla_persistent_cache_directory"
_DEVICE_TYPES = "--tf_xla_persistent_cache_device_types"
_READ_ONLY = "--tf_xla_persistent_cache_read_only"
_PACKAGES = (
    *("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "libtpu"),
    *("nvidia-cudnn-cu12", "nvidia-cublas-cu12", "nvidia-cuda-nvcc-cu12"),
)
_GIB = 2**30


def set_flags(hardware: Hardware) -> None:
    """Call before TensorFlow is imported. A flag that the user has set is left alone."""
    for_gpus_only = hardware.compilation_cache is None
    wanted = _will_use_gpus(hardware) if for_gpus_only else hardware.compilation_cache
    if not wanted or _read_flag(_DIRECTORY) is not None:
        return
    if _may_use_mixed_gpus():
        logger.warning("The compilation cache is off, as one card's programs may not suit the others.")
        return
    try:
        folder = storage.cache_folder() / "xla" / toolchain(with_cpu=not for_gpus_only)
        has_room = _prepare_folder(folder, int(hardware.compilation_cache_gb * _GIB))
    except (OSError, UserError) as error:
        logger.warning("The compilation cache is off: %s.", str(error).rstrip("."))
        return
    _set_default_flag(_DIRECTORY, f'"{folder}"')
    if for_gpus_only:
        _set_default_flag(_DEVICE_TYPES, "GPU")
    if not has_room:
        logger.warning("The disk of %s is nearly full, so newly compiled programs are not kept.", folder)
        _set_default_flag(_READ_ONLY, "true")


def cache_is_on() -> bool:
    """Whether this process writes the GPU programs that it compiles to a cache, ours or the user's."""
    device_types = _read_flag(_DEVICE_TYPES)
    covers_gpus = not device_types or "GPU" in device_types.split(",")
    is_read_only = _read_flag(_READ_ONLY) not in (None, "false", "0")
    return bool(_read_flag(_DIRECTORY)) and covers_gpus and not is_read_only


def _read_flag(name: str) -> str | None:
    """Returns the flag's last value in TF_XLA_FLAGS: "" if it has no value, and None if it is not set."""
    pattern = rf"""(?<!\S){name}(?:=("[^"]*"|'[^']*'|\S*))?(?!\S)"""
    values = re.findall(pattern, os.environ.get("TF_XLA_FLAGS", ""))
    return values[-1].strip("\"'") if values else None


def _set_default_flag(name: str, value: str) -> None:
    if _read_flag(name) is None:
        os.environ["TF_XLA_FLAGS"] = f"{os.environ.get('TF_XLA_FLAGS', '')} {name}={value}".strip()


def _will_use_gpus(hardware: Hardware) -> bool:
    return not hardware.cpu_replicas and not machine.wants_tpu(hardware) and machine.has_cuda_driver()


def _may_use_mixed_gpus() -> bool:
    """With GPUs of different models, TensorFlow would load code compiled for one on the others."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(machine.gpu_models()) > 1 and (visible is None or "," in visible)


def _prepare_folder(folder: Path, max_bytes: int) -> bool:
    """Returns whether the disk has room for new entries."""
    compilation_cache.make_private(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} cannot be written")
    compilation_cache.evict(folder.parent, max_bytes)
    mark = compilation_cache.mark_in_use(folder)
    atexit.register(_release_folder, folder, mark, max_bytes)
    compilation_cache.verify_entries(folder)
    return compilation_cache.has_room(folder)


def _release_folder(folder: Path, mark: IO, max_bytes: int) -> None:
    mark.close()
    with contextlib.suppress(OSError):  # The next start does the same.
        compilation_cache.verify_entries(folder)
        compilation_cache.evict(folder.parent, max_bytes)


def toolchain(with_cpu: bool = False) -> str:
    """A digest of the compiler and devices. TensorFlow's own cache key covers only the program."""
    models = machine.gpu_models()
    parts = [os.environ.get(name, "") for name in ("XLA_FLAGS", "TPU_ACCELERATOR_TYPE")] + sorted(models)
    # Among cards of one model it does not matter which a restarted job is given.
    if len(models) != 1:
        parts.append(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{package} {importlib.metadata.version(package)}")
    if with_cpu:
        parts += sorted(machine.cpu_features())
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
