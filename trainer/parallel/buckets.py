"""Small gradients laid end to end, so that the all-reduce is a few large collectives."""

import math
from collections.abc import Sequence

import more_itertools
import tensorflow as tf

BUCKET_VALUES = 8 * 2**20  # 32 MiB, which bounds the copy that filling a bucket makes

Shape = tuple[int, ...]


class Buckets:
    """The smallest share a bucket of up to `most_values`. A gradient that has one alone keeps its shape."""

    def __init__(self, shapes: Sequence[Shape], most_values: int) -> None:
        self._shapes = list(shapes)
        self._sizes = [math.prod(shape) for shape in shapes]
        by_size = sorted(range(len(shapes)), key=self._sizes.__getitem__)
        self._members = list(
            more_itertools.constrained_batches(
                by_size, most_values, get_len=self._sizes.__getitem__, strict=False
            )
        )

    @property
    def shapes(self) -> list[Shape]:
        return [
            self._shapes[members[0]] if len(members) == 1 else (sum(self._sizes[each] for each in members),)
            for members in self._members
        ]

    def pack(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        buckets = []
        for members in self._members:
            if len(members) == 1:
                buckets.append(gradients[members[0]])
            else:
                # With the largest first, the others stay aligned and need no copy when they are cut out.
                buckets.append(
                    tf.concat([tf.reshape(gradients[each], [-1]) for each in reversed(members)], 0)
                )
        return buckets

    def unpack(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        gradients = {}
        for bucket, members in zip(buckets, self._members, strict=True):
            if len(members) == 1:
                gradients[members[0]] = bucket
                continue
            pieces = tf.split(bucket, [self._sizes[each] for each in reversed(members)])
            for each, piece in zip(reversed(members), pieces, strict=True):
                gradients[each] = tf.reshape(piece, self._shapes[each])
        return [gradients[each] for each in range(len(self._shapes))]
