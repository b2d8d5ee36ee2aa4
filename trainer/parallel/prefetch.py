"""FSDP's prefetch: a block's weights are all-gathered while the block before it runs."""

import tensorflow as tf

from trainer.parallel.collectives import PendingGather
from trainer.parallel.flat_params import FlatParameter
from trainer.parallel.store import ParameterStore
from trainer.tracing.functions import optimization_barrier


class Prefetcher:
    """Orders the all-gathers of all passes, so that at most two blocks' gathered weights exist at once.

    Blocks are named by their paths. For each block that runs, call `gather` and then `release`.
    """

    def __init__(self, store: ParameterStore) -> None:
        self.store = store
        self.reset()

    def reset(self) -> None:
        """Forgets all tensors, which belong to the graph that was being traced."""
        self._graph: tf.Graph | None = None
        self._prefetched: dict[str, PendingGather] = {}
        self._last_result: list[tf.Tensor] = []

    def flats_of(self, block: str) -> list[FlatParameter]:
        return [flat for flat in self.store.flats if flat.block == block]

    def gather(self, block: str, upcoming: str | None, block_input: tf.Tensor) -> list[tf.Tensor]:
        """Returns the block's gathered buffers, and starts the all-gather of the `upcoming` block."""
        graph = tf.compat.v1.get_default_graph()
        if graph is not self._graph:  # A loop's body is a graph of its own.
            self.reset()
            self._graph = graph
        # The last block may be another model's, such as a teacher's, on which this input does not depend.
        ready = optimization_barrier(block_input, *self._last_result)[0]
        pending = self._prefetched.get(block) or self._start(block, after=ready)
        with tf.control_dependencies([ready]):
            buffers = pending.result()

        self._prefetched = {}
        if upcoming == block:  # ALBERT's layers all run one block.
            self._prefetched[block] = PendingGather(lambda: buffers)
        elif upcoming:
            # This waits for `result`, which frees the message that it has copied the buffers from.
            prefetch = self._start(upcoming, after=optimization_barrier(ready, *buffers)[0])
            self._prefetched[upcoming] = prefetch
            with tf.control_dependencies(prefetch.head_start()):
                return tf.identity_n(buffers)
        return buffers

    def release(self, result: tf.Tensor) -> None:
        """Notes a result of the block that was gathered last. Once that exists, its buffers are free."""
        self._last_result = [result]

    def _start(self, block: str, after: tf.Tensor) -> PendingGather:
        variables = self.store.variables
        with tf.control_dependencies([after]):
            shards = [tf.cast(variables[flat].value(), flat.gathered_as) for flat in self.flats_of(block)]
        return self.store.collectives.start_all_gather(shards, after)
