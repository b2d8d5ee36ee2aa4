"""Gradients laid end to end in a few buckets, so that the all-reduce is a few large collectives.

TensorFlow can do this itself, but it then traces several ops for every weight on every replica.
"""

from collections.abc import Sequence

import tensorflow as tf

from trainer.runtime.devices import Runtime

BUCKET_VALUES = 8 * 2**20  # 32 MiB, which bounds the copy that filling a bucket makes


class Buckets:
    """Neighbours share a bucket of up to `most_values`. A gradient that has one alone keeps its shape."""

    def __init__(self, shapes: Sequence[tf.TensorShape], most_values: int) -> None:
        self.contents: list[list[tf.TensorShape]] = []
        room = 0
        for shape in shapes:
            if not self.contents or shape.num_elements() > room:
                self.contents.append([])
                room = most_values
            self.contents[-1].append(shape)
            room -= shape.num_elements()

    @classmethod
    def for_all_reduce(cls, weights: Sequence[tf.Variable], runtime: Runtime) -> "Buckets":
        """One replica has nothing to reduce, and a TPU's compiler joins its collectives itself."""
        joins = runtime.replicas > 1 and runtime.kind != "TPU"
        return cls([weight.shape for weight in weights], BUCKET_VALUES if joins else 0)

    @property
    def shapes(self) -> list[Sequence[int]]:
        return [shapes[0] if len(shapes) == 1 else [sum(_sizes(shapes))] for shapes in self.contents]

    def pack(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        remaining = iter(gradients)
        buckets = []
        for shapes in self.contents:
            if len(shapes) == 1:
                buckets.append(next(remaining))
            else:
                buckets.append(tf.concat([tf.reshape(next(remaining), [-1]) for _ in shapes], 0))
        return buckets

    def unpack(self, buckets: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        gradients = []
        for bucket, shapes in zip(buckets, self.contents, strict=True):
            if len(shapes) == 1:
                gradients.append(bucket)
            else:
                gradients.extend(map(tf.reshape, tf.split(bucket, _sizes(shapes)), shapes))
        return gradients


def _sizes(shapes: Sequence[tf.TensorShape]) -> list[int]:
    return [shape.num_elements() for shape in shapes]
