"""Reads any part of a checkpoint's tensors, however the workers that saved it had cut them."""

import base64
import contextlib
import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainer import storage
from trainer.checkpoints.format import DamagedCheckpoint, check_file
from trainer.errors import Interrupted, TrainerError
from trainer.storage.checksums import CRC_BYTES, block_checksums

_BLOCKS_A_REQUEST = 32
_MOST_ATTEMPTS = 10


class _StoredPiece(NamedTuple):
    file: str
    dtype: str
    shape: list[int]  # of the whole tensor
    start: int  # the index of its first value in the tensor
    offset: int  # in the file, in bytes
    size: int  # in bytes


@contextlib.contextmanager
def reporting_read_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # This does not count as damage, since falling back would lose a checkpoint that may be fine.
        raise TrainerError(f"Cannot read the checkpoint {folder}: {error}") from error


class StoredArrays(Mapping[str, np.ndarray]):
    """A checkpoint's whole tensors by name. Each is read, and checked, only when it is asked for."""

    def __init__(self, folder: str, files: dict[str, Any]) -> None:
        self.folder = folder
        self.files = files
        pieces = defaultdict(list)
        for file, entry in files.items():
            for name, place in entry["arrays"].items():
                pieces[name].append(_StoredPiece(file, **place))
        self._pieces = dict(pieces)
        # Small arrays share blocks, so the latest block is kept, under its file's name and its number.
        self._latest_block: dict[tuple[str, int], bytes] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __getitem__(self, name: str) -> np.ndarray:
        shape = self.shape_of(name)
        return self.read(name, slice(0, math.prod(shape))).reshape(shape)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._pieces[name][0].shape)

    def dtype_of(self, name: str) -> np.dtype:
        return np.dtype(self._pieces[name][0].dtype)

    def read(self, name: str, part: slice) -> np.ndarray:
        """A run of a tensor's values, in row-major order."""
        values = np.empty(part.stop - part.start, self.dtype_of(name))
        width = values.itemsize
        found = 0
        for piece in self._pieces[name]:
            start = max(part.start, piece.start)
            stop = min(part.stop, piece.start + piece.size // width)
            if start < stop:
                target = values[start - part.start : stop - part.start].view(np.uint8)
                self._read_into(target, piece.file, piece.offset + (start - piece.start) * width)
                found += stop - start
        if found != values.size:
            raise DamagedCheckpoint.at(self.folder, f"it lacks a part of {name}")
        return values

    def _read_into(self, target: np.ndarray, file: str, offset: int) -> None:
        block_size = self.files[file]["block_size"]
        end_block = -(-(offset + target.size) // block_size)
        filled = 0
        while filled < target.size:
            block, skipped = divmod(offset + filled, block_size)
            data = self._latest_block.get((file, block))
            if data is None:
                blocks = range(block, min(end_block, block + _BLOCKS_A_REQUEST))
                data = self._read_blocks(file, blocks)
                self._latest_block = {(file, blocks[-1]): data[(len(blocks) - 1) * block_size :]}
            wanted = np.frombuffer(data, np.uint8)[skipped : skipped + target.size - filled]
            target[filled : filled + wanted.size] = wanted
            filled += wanted.size

    def _read_blocks(self, file: str, blocks: range) -> bytes:
        entry = self.files[file]
        block_size = entry["block_size"]
        expected = base64.b64decode(entry["block_crc32c"])[CRC_BYTES * blocks.start : CRC_BYTES * blocks.stop]
        path = storage.join(self.folder, file)
        with reporting_read_errors(self.folder):
            for _ in range(_MOST_ATTEMPTS):
                with contextlib.suppress(FileNotFoundError):
                    data = storage.read_range(path, block_size * blocks.start, block_size * blocks.stop)
                    if b"".join(block_checksums(io.BytesIO(data), block_size)) == expected:
                        return data
                # If the stored file is intact, the bytes were spoilt on their way here.
                check_file(self.folder, file, entry)
        raise Interrupted(f"{path} kept arriving corrupted. Run the same command again to resume.")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    arrays: StoredArrays
    record: dict[str, Any]
