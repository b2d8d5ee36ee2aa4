"""Quantises a matrix to NF4 with double quantisation, as QLoRA does (Dettmers et al., 2023)."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from trainer.layers.quantization.format import Format, QuantizedMatrix

NF4 = Format("nf4", block_size=64, group_size=256)

# Quantiles of a normal distribution, from the paper's appendix E.
TABLE = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_SMALLEST_SCALE = np.float32(1e-38)  # keeps the reciprocal finite for a block of zeros
_BLOCKS_AT_ONCE = 4096  # so that the passes over them stay in a core's cache


@functools.cache
def scale_table() -> np.ndarray:
    """The 8-bit dynamic type: 0, 1, and in each of seven decades twice as many numbers as in the last."""
    magnitudes = []
    for decade in range(7):
        edges = np.linspace(0.1, 1, 2**decade + 1)
        magnitudes.append(10.0 ** (decade - 6) * (edges[:-1] + edges[1:]) / 2)
    positive = np.concatenate(magnitudes)
    return np.concatenate([-positive[::-1], [0], positive, [1]]).astype(np.float32)


def _midpoints(table: np.ndarray) -> np.ndarray:
    return (table[:-1] + table[1:]) / 2


def _in_rows(values: np.ndarray, length: int) -> np.ndarray:
    flat = values.reshape(-1)
    padding = -flat.size % length
    return (np.pad(flat, (0, padding)) if padding else flat).reshape(-1, length)


def _normalise(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows scaled to at most 1, and their largest magnitudes."""
    absmax = np.abs(rows).max(1)
    # bitsandbytes multiplies by the reciprocal. A division would round some values to another index.
    return rows * (1 / np.maximum(absmax, _SMALLEST_SCALE))[:, None], absmax


def _quantize_blocks(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nibbles and the scales. A value on a midpoint takes the lower index."""
    normalised, scales = _normalise(blocks)
    indices = np.zeros(blocks.shape, np.uint8)
    for midpoint in _midpoints(TABLE):  # With so few, this is several times as fast as a binary search.
        indices += (normalised > midpoint).view(np.uint8)
    return (indices[:, 0::2] << 4) | indices[:, 1::2], scales


def quantize(matrix: np.ndarray) -> QuantizedMatrix:
    assert NF4.group_size
    blocks = _in_rows(np.asarray(matrix, np.float32), NF4.block_size)
    chunks = (blocks[start : start + _BLOCKS_AT_ONCE] for start in range(0, len(blocks), _BLOCKS_AT_ONCE))
    with ThreadPoolExecutor() as pool:
        nibbles, scales = map(np.concatenate, zip(*pool.map(_quantize_blocks, chunks), strict=True))
    offset = scales.mean(dtype=np.float64, keepdims=True).astype(np.float32)
    normalised, absmax = _normalise(_in_rows(scales - offset, NF4.group_size))
    parts = {
        "nibbles": nibbles,
        "table": TABLE,
        "absmax": absmax,
        "scale_indices": np.searchsorted(_midpoints(scale_table()), normalised),
        "scale_table": scale_table(),
        "scale_offset": offset,
    }
    return QuantizedMatrix.from_parts(NF4, matrix.shape, parts)
