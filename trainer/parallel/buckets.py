"""Gradient buckets, as in PyTorch's DDP, so that the all-reduce is a few large collectives."""

import math
from collections.abc import Sequence

import more_itertools
import tensorflow as tf

BUCKET_VALUES = 8 * 2**20  # 32 MiB, which bounds the copy that filling a bucket makes

Shape = tuple[int, ...]


class Buckets:
    """Small gradients share a bucket of up to `most_values`. A gradient that is alone keeps its shape."""

    def __init__(self, shapes: Sequence[Shape], most_values: int) -> None:
        self._shapes = list(shapes)
        self._sizes = [math.prod(shape) for shape in shapes]
        size_of = self._sizes.__getitem__
        by_size = sorted(range(len(shapes)), key=size_of)
        batches = more_itertools.constrained_batches(by_size, most_values, get_len=size_of, strict=False)
        # With the largest first, the others stay aligned and need no copy when they are cut out.
        self._members = [batch[::-1] for batch in batches]
        self.shapes: list[Shape] = [
            shapes[members[0]] if len(members) == 1 else (sum(map(size_of, members)),)
            for members in self._members
        ]

    def pack(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        buckets = []
        for members in self._members:
            if len(members) == 1:
                buckets.append(gradients[members[0]])
            else:
                buckets.append(tf.concat([tf.reshape(gradients[each], [-1]) for each in members], 0))
        return buckets

    def unpack(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        gradients = {}
        for bucket, members in zip(buckets, self._members, strict=True):
            if len(members) == 1:
                gradients[members[0]] = bucket
                continue
            pieces = tf.split(bucket, [self._sizes[each] for each in members])
            for each, piece in zip(members, pieces, strict=True):
                gradients[each] = tf.reshape(piece, self._shapes[each])
        return [gradients[each] for each in range(len(self._shapes))]
