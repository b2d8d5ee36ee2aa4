"""Which values of each weight lie in a shard of a flat parameter."""

from typing import NamedTuple

from trainer.layers.parameters import Parameter
from trainer.parallel.flat_params import FlatParameter


class Span(NamedTuple):
    """A run of one weight's values, in row-major order."""

    parameter: Parameter
    in_weight: slice
    in_shard: slice


def spans_in_shard(flat: FlatParameter, rank: int, shards: int = 1) -> list[Span]:
    """The spans of a shard, or of several laid end to end. An unsharded buffer is the one shard of rank 0."""
    shard_start = rank * flat.shard_size
    spans = []
    for parameter, offset in zip(flat.parameters, flat.offsets, strict=True):
        start = max(offset, shard_start)
        stop = min(offset + parameter.size, shard_start + shards * flat.shard_size)
        if start < stop:
            in_weight = slice(start - offset, stop - offset)
            spans.append(Span(parameter, in_weight, slice(start - shard_start, stop - shard_start)))
    return spans
