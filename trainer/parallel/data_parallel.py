"""DDP and ZeRO-1, in which all weights are unsharded for a whole pass. ZeRO-1 all-gathers them first."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.layers.parameters import Parameter, bind_parameters
from trainer.models.gatherer import ParamGatherer
from trainer.parallel.flat_params import FlatParameter
from trainer.parallel.store import ParameterStore
from trainer.tracing.functions import in_xla_context, optimization_barrier

# For each flat parameter that trains, the tensors whose gradients make up its own.
Sources = dict[FlatParameter, list[tf.Tensor]]


def unflatten(flat: FlatParameter, buffer: tf.Tensor) -> list[tf.Tensor]:
    """Splits a gathered buffer and upcasts it, so gradients sum in float32. XLA drops the round trip."""
    return [tf.cast(piece, flat.dtype) for piece in flat.split(buffer)]


def _split_for_xla(flat: FlatParameter, buffer: tf.Tensor) -> list[tf.Tensor]:
    """Splits a buffer so that XLA casts each slice separately.

    XLA would otherwise cast the whole buffer, and leave the matmuls that read its slices out of its CUDA
    graphs. Multiplying by a 1 that it cannot see through prevents that, and is fused with the cast.
    """
    pieces = flat.split(buffer)
    if flat.keeps_shape or not flat.dtype.is_floating or not in_xla_context():
        return pieces
    (one,) = optimization_barrier(tf.ones([], flat.dtype))
    return [piece * one for piece in pieces]


def flat_gradient(
    flat: FlatParameter, gradients: Sequence[tf.Tensor | None], of: Sequence[tf.Tensor]
) -> tf.Tensor:
    """Joins the weights' gradients. A tape gives None for an unused weight, and sparse rows for a table."""
    dense = []
    for gradient, weight in zip(gradients, of, strict=True):
        if gradient is None:
            gradient = tf.zeros(weight.shape)
        elif isinstance(gradient, tf.IndexedSlices):
            gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, weight.shape[0])
        gradient.set_shape(weight.shape)
        dense.append(gradient)
    return flat.join(dense)


class DataParallel(ParamGatherer):
    def __init__(self, store: ParameterStore) -> None:
        self.store = store
        self.collectives = store.collectives
        self.root_flats = [flat for flat in store.flats if not flat.block]
        self.gathered = [flat for flat in self.root_flats if flat.is_sharded]

    def load(self, value_of: Callable[[Parameter], np.ndarray], paths: Container[str]) -> None:
        for flat, variable in self.store.variables.items():
            if flat.name in paths:
                self.store.write(flat, variable, value_of)

    def all_gather(self, flats: Sequence[FlatParameter], after: tf.Tensor | None = None) -> list[tf.Tensor]:
        """All-gathers these flat parameters. It waits for `after`, so that they are not held too early."""
        with tf.control_dependencies([] if after is None else [after]):
            shards = [tf.cast(self.store.variables[flat].value(), flat.gathered_as) for flat in flats]
        return [self.collectives.all_gather(shard, after) for shard in shards]

    @contextlib.contextmanager
    def unsharded(self, buffers: Sequence[tf.Tensor]) -> Iterator[Sources]:
        """Lets the model run within this context. `buffers` are the all-gathered values of `gathered`.

        It yields the tensors for a tape to watch. These are the single weights, since watching a buffer would
        make each weight's gradient as large as the buffer.
        """
        gathered = dict(zip(self.gathered, buffers, strict=True))
        values: dict[Parameter, tf.Tensor] = {}
        sources: Sources = {}
        for flat in self.root_flats:
            variable = self.store.variables[flat]
            if flat.parameters[0].variable is not None:
                pieces = [variable]
            elif flat.is_sharded:
                pieces = unflatten(flat, gathered[flat])
            else:
                pieces = _split_for_xla(flat, variable.value())
            if flat.parameters[0].variable is None:
                values |= zip(flat.parameters, pieces, strict=True)
            if flat.trains:
                sources[flat] = pieces
        with bind_parameters(values):
            yield sources
