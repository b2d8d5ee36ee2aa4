"""Each replica's part of the sharded weights, and how whole tensors get there and back."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from trainer.layers.parameters import Parameter, snapshot
from trainer.models.transformer import TEACHER_PREFIX, Transformer
from trainer.runtime.devices import Runtime
from trainer.runtime.exchange import exchange_for, per_replica_variable
from trainer.sharding.bundles import Bundle, bundles_of


class Shards:
    """Whole tensors exist only on the host, and there a bundle at a time."""

    def __init__(self, model: Transformer, runtime: Runtime) -> None:
        self.runtime = runtime
        self.exchange = exchange_for(runtime)
        borrowed = (each for each in model.held if each.is_sharded)
        self.bundles = bundles_of(borrowed, runtime.replicas)
        with runtime.strategy.scope():
            self.parts = {
                bundle: per_replica_variable(tf.zeros([bundle.part_size], bundle.stored_as))
                for bundle in self.bundles
            }
        places = runtime.gather(np.array(self.exchange.places, np.int64))
        self._owners = np.argsort(places.ravel())  # for each place, a replica in the workers' order

    def write(self, bundle: Bundle, parts: tf.Variable, value_of: Callable[[Parameter], np.ndarray]) -> None:
        """`parts` is the bundle's own variable, or one of its moments."""
        rows = bundle.join_on_host(value_of).reshape(bundle.replicas, -1)
        for place, part in zip(self.exchange.places, self._local(parts), strict=True):
            with tf.device(part.device):
                part.assign(rows[place].copy())  # a CPU would adopt the view, and keep every row alive

    def read(self, bundle: Bundle, parts: tf.Variable) -> dict[str, np.ndarray]:
        """Float32 tensors by path. Every worker must call it."""
        local = np.stack([snapshot(part) for part in self._local(parts)])
        rows = self.runtime.gather(local).reshape(bundle.replicas, -1)
        return bundle.split_on_host(rows[self._owners].ravel())

    def exact_weights(self) -> dict[str, np.ndarray]:
        """On the chief, those that are held in float32. Every worker must call it."""
        weights: dict[str, np.ndarray] = {}
        for bundle, parts in self.parts.items():
            if bundle.stored_as == tf.float32 and not bundle.name.startswith(TEACHER_PREFIX):
                found = self.read(bundle, parts)
                weights |= found if self.runtime.is_chief else {}
        return weights

    def _local(self, parts: tf.Variable) -> tuple[tf.Variable, ...]:
        return self.runtime.strategy.experimental_local_results(parts)
