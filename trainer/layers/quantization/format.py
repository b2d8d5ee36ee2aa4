"""bitsandbytes' 4-bit format, and how one matrix in it is laid out as one vector of bytes.

A matrix is flattened by rows and cut into blocks. Each value is a 4-bit index into a table of 16 numbers,
times its block's scale. Double quantisation stores the scales in the same way, with 8-bit indices.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

Array = TypeVar("Array")
# TensorFlow cuts a vector without copying only at multiples of this many bytes.
_ALIGNMENT = 64


class Parts(NamedTuple, Generic[Array]):
    """One matrix. Without double quantisation, `absmax` holds the scales and the last three are empty."""

    nibbles: Array  # two indices in each byte, the earlier one in the high half
    table: Array
    absmax: Array  # the scale of each block, or with double quantisation of each group of blocks
    scale_indices: Array
    scale_table: Array
    scale_offset: Array


PART_TYPES = Parts(np.uint8, np.float32, np.float32, np.uint8, np.float32, np.float32)


@dataclass(frozen=True)
class Format:
    name: str = "nf4"  # or "fp4", which differs only in its table
    block_size: int = 64
    group_size: int | None = 256  # the blocks that share a second scale; None without double quantisation

    def lengths(self, size: int) -> Parts[int]:
        """The length of each part for a matrix of `size` values. Blocks and groups are padded until whole."""
        blocks = math.ceil(size / self.block_size)
        nibbles = blocks * self.block_size // 2
        if self.group_size is None:
            return Parts(nibbles, 16, blocks, 0, 0, 0)
        groups = math.ceil(blocks / self.group_size)
        return Parts(nibbles, 16, groups, groups * self.group_size, 256, 1)

    def byte_ranges(self, size: int) -> list[range]:
        """Where each part lies in the matrix's vector of bytes."""
        ranges = []
        start = 0
        for length, dtype in zip(self.lengths(size), PART_TYPES, strict=True):
            ranges.append(range(start, start + length * np.dtype(dtype).itemsize))
            start = math.ceil(ranges[-1].stop / _ALIGNMENT) * _ALIGNMENT
        return ranges

    def packed_size(self, size: int) -> int:
        return math.ceil(self.byte_ranges(size)[-1].stop / _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Quantization:
    """Which linear layers of a model are held in 4 bits."""

    format: Format
    paths: frozenset[str]  # each ends in a dot

    def with_prefix(self, prefix: str) -> "Quantization":
        return Quantization(self.format, frozenset(prefix + path for path in self.paths))


@dataclass(frozen=True)
class QuantizedMatrix:
    """An [outputs, inputs] matrix on the host."""

    format: Format
    shape: tuple[int, ...]
    packed: np.ndarray

    @classmethod
    def from_parts(
        cls, format: Format, shape: tuple[int, ...], parts: Mapping[str, np.ndarray]
    ) -> "QuantizedMatrix":
        """`parts` has the names of `Parts`. Each is padded with zeros to its length."""
        size = math.prod(shape)
        matrix = cls(format, shape, np.zeros(format.packed_size(size), np.uint8))
        for name, values in parts.items():
            getattr(matrix.parts, name)[: values.size] = values.reshape(-1)
        return matrix

    @property
    def parts(self) -> Parts[np.ndarray]:
        """Views of `packed`."""
        ranges = self.format.byte_ranges(math.prod(self.shape))
        pieces = (self.packed[each.start : each.stop] for each in ranges)
        return Parts(*(piece.view(dtype) for piece, dtype in zip(pieces, PART_TYPES, strict=True)))

    def scales(self) -> np.ndarray:
        """The scale of each block."""
        parts = self.parts
        if self.format.group_size is None:
            return parts.absmax
        by_group = parts.scale_table[parts.scale_indices].reshape(-1, self.format.group_size)
        scales = by_group * parts.absmax[:, None] + parts.scale_offset
        return scales.reshape(-1)[: math.ceil(math.prod(self.shape) / self.format.block_size)]

    def dequantize(self) -> np.ndarray:
        """The float32 values, equal to bitsandbytes' in every bit."""
        parts = self.parts
        values = byte_table(parts.table)[parts.nibbles].reshape(-1, self.format.block_size)
        values *= self.scales()[:, None]
        return values.reshape(-1)[: math.prod(self.shape)].reshape(self.shape)


def byte_table(table: np.ndarray) -> np.ndarray:
    """The [256, 2] pair of values that each byte stands for."""
    return np.stack([np.repeat(table, 16), np.tile(table, 16)], 1)
