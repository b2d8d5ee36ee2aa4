"""Multiplies by a 4-bit matrix on a device. Each product dequantises the matrix, and does not keep it."""

import math

import tensorflow as tf

from trainer.layers.quantization.format import PART_TYPES, Format, Parts
from trainer.tracing.functions import in_xla_context, needs_gradient, optimization_barrier


def _unpack(packed: tf.Tensor, format: Format, size: int) -> Parts[tf.Tensor]:
    parts = []
    for place, dtype in zip(format.byte_ranges(size), map(tf.as_dtype, PART_TYPES), strict=True):
        piece = tf.slice(packed, [place.start], [len(place)])
        parts.append(piece if dtype == tf.uint8 else tf.bitcast(tf.reshape(piece, [-1, dtype.size]), dtype))
    return Parts(*parts)


def _look_up(table: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(table, tf.cast(indices, tf.int32))


def _scales(parts: Parts[tf.Tensor], format: Format) -> tf.Tensor:
    if format.group_size is None:
        return parts.absmax
    absmax = parts.absmax[:, None]
    by_group = tf.reshape(_look_up(parts.scale_table, parts.scale_indices), [-1, format.group_size])
    # The minimum changes no value. It stops XLA from fusing the product and the sum, which would round
    # once where bitsandbytes rounds twice.
    scales = tf.minimum(by_group * absmax, absmax) + parts.scale_offset
    return tf.reshape(scales, [-1])[: 2 * parts.nibbles.shape[0] // format.block_size]


def _table_values(parts: Parts[tf.Tensor]) -> tf.Tensor:
    """The [bytes, 2] values that the nibbles stand for, before they are scaled."""
    if in_xla_context():
        shifted = tf.bitwise.right_shift(parts.nibbles[:, None], tf.constant([4, 0], tf.uint8))
        return _look_up(parts.table, tf.bitwise.bitwise_and(shifted, tf.constant(15, tf.uint8)))
    # Op by op, each step is a pass over memory, so both halves of a byte are looked up at once.
    pairs = tf.stack(tf.meshgrid(parts.table, parts.table, indexing="ij"), -1)
    return _look_up(tf.reshape(pairs, [256, 2]), parts.nibbles)


def dequantize(packed: tf.Tensor, format: Format, shape: tuple[int, ...], dtype: tf.DType) -> tf.Tensor:
    size = math.prod(shape)
    parts = _unpack(packed, format, size)
    blocks = tf.reshape(_table_values(parts), [-1, format.block_size]) * _scales(parts, format)[:, None]
    return tf.reshape(tf.reshape(tf.cast(blocks, dtype), [-1])[:size], shape)


def quantized_matmul(
    values: tf.Tensor, packed: tf.Tensor, format: Format, shape: tuple[int, ...], transpose: bool = True
) -> tf.Tensor:
    """Multiplies `values` by the transpose of the [outputs, inputs] matrix, or by the matrix itself."""

    def multiply(values: tf.Tensor) -> tf.Tensor:
        # The barrier makes the matrix wait for the values. Otherwise all of a model's matrices could be
        # dequantised at the start of a step, or once for both passes, or outside the loop that generates.
        ready_values, ready_packed = optimization_barrier(values, packed)
        matrix = dequantize(ready_packed, format, shape, values.dtype)
        return tf.matmul(ready_values, matrix, transpose_b=transpose)

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        return quantized_matmul(tf.convert_to_tensor(upstream), packed, format, shape, not transpose)

    # A SavedModel would warn about each custom gradient whenever it is loaded.
    if not needs_gradient(values):
        return multiply(values)
    return tf.custom_gradient(lambda values: (multiply(values), backward))(values)
