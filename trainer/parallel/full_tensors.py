"""Lets the chief fetch one whole weight at a time, wherever its shards are."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np

from trainer.layers.parameters import Parameter
from trainer.parallel.flat_params import FlatParameter
from trainer.parallel.spans import spans_in_shard
from trainer.parallel.store import ParameterStore, snapshot

FullTensor = Callable[[Parameter], np.ndarray]

_DONE = -1
# Neighbouring weights lie in a few buffers of up to 128 MiB, which are copied from the devices only once.
_CACHED_BUFFERS = 4


@contextlib.contextmanager
def full_tensors(store: ParameterStore) -> Iterator[FullTensor]:
    """Yields a function that gives a weight's value, in the type that the devices hold it in.

    Every worker must enter the block, which must hold no other collective. Only the chief may call the
    function, in any order and at any pace. The others answer it, and enter once the chief has left.
    """
    gatherer = _WeightGatherer(store)
    store.runtime.hosts.barrier()
    if not store.runtime.is_chief:
        gatherer.serve()
    try:
        yield gatherer.fetch
    finally:
        gatherer.close()


class _WeightGatherer:
    def __init__(self, store: ParameterStore) -> None:
        self.store = store
        self.hosts = store.runtime.hosts
        self.flat_of = {parameter: flat for flat in store.flats for parameter in flat.parameters}
        self.parameters = list(self.flat_of)
        self._cached_shards = functools.lru_cache(_CACHED_BUFFERS)(self._copy_shards)

    def fetch(self, parameter: Parameter) -> np.ndarray:
        assert self.store.runtime.is_chief
        flat = self.flat_of[parameter]
        if flat.keeps_shape:
            return snapshot(self.store.copies_of(self.store.variables[flat])[0])
        value = self._fill_own_part(parameter)
        if flat.is_sharded:
            self.hosts.announce(self.parameters.index(parameter))
            self.hosts.merge(value)
        return value

    def serve(self) -> None:
        while (index := self.hosts.await_announcement()) != _DONE:
            self.hosts.merge(self._fill_own_part(self.parameters[index]))

    def close(self) -> None:
        self._cached_shards.cache_clear()
        if self.store.runtime.is_chief:
            self.hosts.announce(_DONE)

    def _fill_own_part(self, parameter: Parameter) -> np.ndarray:
        """The weight, with zeros where another worker holds its values."""
        flat = self.flat_of[parameter]
        value = np.zeros(parameter.size, flat.dtype.as_numpy_dtype)
        # A weight with a buffer to itself may be large, so its shards come one at a time and are not kept.
        shards = self._cached_shards(flat) if len(flat.parameters) > 1 else self._each_shard(flat)
        for rank, shard in shards:
            for span in spans_in_shard(flat, rank):
                if span.parameter is parameter:
                    value[span.in_weight] = shard[span.in_shard]
        return value.reshape(parameter.shape)

    def _each_shard(self, flat: FlatParameter) -> Iterator[tuple[int, np.ndarray]]:
        for rank, copy in self.store.local_shards(flat, self.store.variables[flat]).items():
            yield rank, snapshot(copy)

    def _copy_shards(self, flat: FlatParameter) -> list[tuple[int, np.ndarray]]:
        return list(self._each_shard(flat))
