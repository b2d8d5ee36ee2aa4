"""Writing safetensors files that others can read, and telling whether a model's file is whole."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from trainer import storage


def save_tensors(tensors: dict[str, np.ndarray], file: Path, metadata: dict[str, str] | None = None) -> None:
    """safetensors makes its files private. This one gets the mode that the umask gives any new file."""
    file.touch()
    mode = file.stat().st_mode
    safetensors.numpy.save_file(tensors, file, metadata)
    file.chmod(mode)


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def is_well_formed(path: str) -> bool:
    try:
        with storage.reading(path) as file:
            if file.suffix == ".json":
                json.loads(file.read_bytes())
            elif is_weights(path):
                with safetensors.safe_open(file, "np"):  # checks the file's length against its header
                    pass
            return file.stat().st_size > 0
    except (FileNotFoundError, ValueError, safetensors.SafetensorError):
        return False
