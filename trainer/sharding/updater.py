"""The update of each replica's own parts."""

import tensorflow as tf

from trainer import config
from trainer.models.transformer import Transformer
from trainer.optim.updater import Updater
from trainer.runtime.exchange import per_replica_variable
from trainer.sharding.shards import Shards


class ShardUpdater(Updater):
    """Its weights are the parts of the bundles that train, and then the user's own layers, which stay whole.

    AdamW treats each cell alone, so a part of a bundle is updated like any vector. Padding stays zero.
    """

    def __init__(self, model: Transformer, shards: Shards, settings: config.Optimizer, scaled: bool) -> None:
        self.bundles = {bundle.name: bundle for bundle in shards.bundles if bundle.trains}
        self.whole = {each.path: each.variable for each in model.trained if not each.is_sharded}
        parts = {name: shards.parts[bundle] for name, bundle in self.bundles.items()}
        super().__init__(parts | self.whole, settings, scaled)

    def _new_moment(self, path: str, shape: tuple[int, ...]) -> tf.Variable:
        if path in self.bundles:
            return per_replica_variable(tf.zeros(shape))
        return super()._new_moment(path, shape)

    def _is_matrix(self, path: str) -> bool:
        return self.bundles[path].holds_matrices if path in self.bundles else super()._is_matrix(path)
