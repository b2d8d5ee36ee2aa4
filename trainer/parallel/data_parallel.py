"""DDP and ZeRO-1: every weight is whole for a full pass. Those that are sharded are gathered before it."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.layers.parameters import Parameter, bound
from trainer.layers.recomputation import optimization_barrier
from trainer.models.gatherer import ParamGatherer
from trainer.parallel.flat_params import FlatParameter
from trainer.parallel.store import ParameterStore
from trainer.tracing.functions import in_xla_context

# For each flat parameter that trains, the tensors whose gradients make up its own.
Sources = dict[FlatParameter, list[tf.Tensor]]


def unflatten(flat: FlatParameter, whole: tf.Tensor) -> list[tf.Tensor]:
    """Gathered weights are widened again, so a gradient is summed in float32. XLA drops the round trip."""
    return [tf.cast(piece, flat.dtype) for piece in flat.split(whole)]


def _cut_by_kernels(flat: FlatParameter, whole: tf.Tensor) -> list[tf.Tensor]:
    """XLA would cast the buffer whole, and keep the products that read its slices out of its CUDA graphs.

    A factor of one that it cannot see through keeps each cast beside its slice, and is fused with both.
    """
    pieces = flat.split(whole)
    if flat.keeps_shape or not in_xla_context():
        return pieces
    (one,) = optimization_barrier(tf.ones([], flat.dtype))
    return [piece * one for piece in pieces]


def flat_gradient(
    flat: FlatParameter, gradients: Sequence[tf.Tensor | None], of: Sequence[tf.Tensor]
) -> tf.Tensor:
    """A tape gives None for a weight that was not used, and only some rows for a table."""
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
        self.for_the_pass = [flat for flat in store.flats if not flat.block]
        self.gathered = [flat for flat in self.for_the_pass if flat.is_sharded]

    def load(self, value_of: Callable[[Parameter], np.ndarray], paths: Container[str]) -> None:
        for flat, variable in self.store.variables.items():
            if flat.name in paths:
                self.store.write(flat, variable, value_of)

    def all_gather(self, flats: Sequence[FlatParameter], after: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Without `after`, they are fetched at once, however late they are needed."""
        with tf.control_dependencies([] if after is None else [after]):
            shards = [tf.cast(self.store.variables[flat].value(), flat.gathered_as) for flat in flats]
        return [self.collectives.all_gather(shard, after) for shard in shards]

    @contextlib.contextmanager
    def unsharded(self, wholes: Sequence[tf.Tensor]) -> Iterator[Sources]:
        """While it is open, the model can run. `wholes` are the values of `gathered`.

        A tape must watch the pieces. If it watched a buffer, each piece's gradient would be that large.
        """
        gathered = dict(zip(self.gathered, wholes, strict=True))
        values: dict[Parameter, tf.Tensor] = {}
        sources: Sources = {}
        for flat in self.for_the_pass:
            variable = self.store.variables[flat]
            if flat.parameters[0].variable is not None:
                pieces = [variable]
            else:
                is_gathered = flat.is_sharded
                pieces = (
                    unflatten(flat, gathered[flat])
                    if is_gathered
                    else _cut_by_kernels(flat, variable.value())
                )
                values |= zip(flat.parameters, pieces, strict=True)
            if flat.trains:
                sources[flat] = pieces
        with bound(values):
            yield sources
