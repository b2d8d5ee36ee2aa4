"""Running one function on every replica."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from trainer.parallel.collectives import Collectives
from trainer.runtime.devices import Runtime
from trainer.tracing.functions import TraceCache, TracedFunction, specs_of, tensors_in, with_tensors
from trainer.tracing.segments import SegmentedFunction


def run_on_replicas(
    runtime: Runtime, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]
) -> list[Any]:
    """Each of this process's replicas calls `function` with its own arguments. All are of one structure."""
    strategy = runtime.strategy
    first = runtime.local_replicas.start
    distributed = strategy.experimental_distribute_values_from_function(
        lambda context: tensors_in(arguments[context.replica_id_in_sync_group - first])
    )
    results = strategy.run(lambda tensors: function(*with_tensors(arguments[0], tensors)), [distributed])
    return list(strategy.experimental_local_results(results))


def run_on_first_replica(
    runtime: Runtime, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]
) -> list[Any]:
    results = []

    def if_first() -> None:
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        if tf.get_static_value(replica) == runtime.local_replicas.start:
            results.append(function(*arguments[0]))

    runtime.strategy.run(if_first)
    return results


class ReplicaFunction:
    """What each replica runs. It is traced for the first replica, and the others call that graph."""

    def __init__(
        self,
        function: Callable[..., Any],
        runtime: Runtime,
        xla: bool,
        collectives: Collectives,
        inlined: bool = True,
    ) -> None:
        self.collectives = collectives
        self.function = function
        self.extended = runtime.strategy.extended
        self.on_tpu = runtime.kind == "TPU"
        self.xla = xla
        self.inlined = inlined and len(runtime.local_replicas) == 1
        self._traces: TraceCache[TracedFunction] = TraceCache()

    def __call__(self, *arguments: Any) -> Any:
        if self.on_tpu:  # TPUStrategy traces one replica anyway, and must be left free to compile all of it
            return self.function(*arguments)
        specs = specs_of(arguments)
        holds_collectives = not self.xla
        signature = (specs, holds_collectives and self.collectives.is_detached)
        traced = self._traces.get(
            signature, lambda: TracedFunction(self.function, specs, self.xla, self.inlined)
        )
        # No public call takes other variables than those that the graph was traced with.
        variables = [self._find_replica_handle(each) for each in traced.graph.captured_inputs]
        return with_tensors(traced.results, traced.graph._call_flat(tensors_in(arguments), variables))

    def _find_replica_handle(self, captured: tf.Tensor) -> tf.Tensor:
        """Maps the handle of one replica's copy of a variable to that of the calling replica's copy."""
        container = self.extended.value_container(captured)
        return captured if container is captured else container.handle


def compiled_pass(
    function: Callable[..., Any],
    runtime: Runtime,
    collectives: Collectives,
    xla: bool,
    holds_collectives: bool,
) -> Callable[..., Any]:
    """Compiles a function that a replica calls. A TPU needs none of this, as it compiles the whole step."""
    if not xla or runtime.kind == "TPU":
        return function
    if holds_collectives:
        return SegmentedFunction(function)
    return ReplicaFunction(function, runtime, True, collectives)
