"""A checkpoint's safetensors files, and the index with which any part of one is read and checked alone."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer import storage
from trainer.storage.checksums import block_checksums

# Each block has a checksum, so a reader takes less than this much too many at either end of a range.
BLOCK_BYTES = 1 << 20

_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_TYPE_CODES = {
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "int32": "I32",
    "int64": "I64",
    "bool": "BOOL",
}
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}


class Piece(NamedTuple):
    """A run of a tensor's values in row-major order, or the whole tensor."""

    values: np.ndarray
    start: int
    shape: tuple[int, ...]  # of the whole tensor

    @classmethod
    def of(cls, array: "np.ndarray | Piece") -> "Piece":
        return array if isinstance(array, Piece) else cls(np.asarray(array), 0, array.shape)


def write_file(path: str, pieces: Mapping[str, Piece]) -> dict[str, Any]:
    """Writes a file under a fresh name, and returns its entry for the marker."""
    with storage.creating(path) as file:
        _write_safetensors(file, {name: piece.values for name, piece in pieces.items()})
        entry = storage.file_checksum(file)._asdict() | index_file(file)
    for name, piece in pieces.items():
        entry["arrays"][name] |= {"shape": list(piece.shape), "start": piece.start}
    return entry


def _write_safetensors(file: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """The library would sort the arrays by name. In this order, a resume reads the file front to back."""
    header = {}
    offset = 0
    for name, array in arrays.items():
        offsets = [offset, offset + array.nbytes]
        header[name] = {"dtype": _TYPE_CODES[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for array in arrays.values():
            stream.write(np.ascontiguousarray(array).reshape(-1).data)


def index_file(file: Path) -> dict[str, Any]:
    """Where each array lies in a file, and the checksums of its blocks. Arrays are taken to be whole."""
    with file.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        header = json.loads(stream.read(header_bytes))
        stream.seek(0)
        checksums = b"".join(block_checksums(stream, BLOCK_BYTES))
    header.pop("__metadata__", None)
    arrays = {}
    for name, stored in header.items():
        begin, end = stored["data_offsets"]
        arrays[name] = {
            "dtype": _TYPE_NAMES[stored["dtype"]],
            "shape": stored["shape"],
            "start": 0,
            "offset": _LENGTH_BYTES + header_bytes + begin,
            "size": end - begin,
        }
    return {"block_size": BLOCK_BYTES, "block_crc32c": base64.b64encode(checksums).decode(), "arrays": arrays}
