"""FSDP (ZeRO-3): a block's weights are all-gathered for its forward pass, and again for its backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from trainer.errors import UserError
from trainer.layers.block import Block
from trainer.layers.block_graphs import BlockCall, BlockGraph
from trainer.layers.parameters import Parameter
from trainer.parallel.data_parallel import DataParallel, Sources, flat_gradient, unflatten
from trainer.parallel.flat_params import FlatParameter
from trainer.parallel.prefetch import Prefetcher
from trainer.parallel.store import ParameterStore
from trainer.tracing.functions import (
    in_xla_context,
    needs_gradient,
    optimization_barrier,
    tensors_in,
    uncompiled,
    with_tensors,
)
from trainer.tracing.segments import SegmentedFunction


class _BlockPrograms:
    """The forward and backward programs that all layers of one kind share. They take gathered buffers."""

    def __init__(
        self, call: BlockCall, graph: BlockGraph, flats: list[FlatParameter], compiled: bool
    ) -> None:
        self.graph = graph
        self.flats = flats
        self.parameters = call.parameters
        self.forward = tf.function(self._forward, jit_compile=compiled or None, autograph=False)
        self.backward = tf.function(self._backward, jit_compile=compiled or None, autograph=False)

    def _weights(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        values: dict[Parameter, tf.Tensor] = {}
        for flat, buffer in zip(self.flats, buffers, strict=True):
            values |= zip(flat.parameters, unflatten(flat, buffer), strict=True)
        return [values[parameter] for parameter in self.parameters]

    def _forward(self, buffers: list[tf.Tensor], inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.device(None):
            return self.graph.outputs([*self._weights(buffers), *inputs])

    def _backward(
        self, buffers: list[tf.Tensor], inputs: list[tf.Tensor], upstream: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor | None]]:
        """Returns the unsharded gradient of each trainable buffer, and each input's gradient or None."""
        with tf.device(None):
            weights = self._weights(buffers)
            assert self.graph.passes
            gradients = self.graph.passes.recompute_backward([*weights, *inputs], upstream)
            buffer_gradients = []
            for flat in self.flats:
                if flat.trains:
                    indices = [self.parameters.index(parameter) for parameter in flat.parameters]
                    pieces = [gradients[index] for index in indices]
                    buffer_gradients.append(
                        flat_gradient(flat, pieces, [weights[index] for index in indices])
                    )
        return buffer_gradients, gradients[len(weights) :]


class FullyShardedDataParallel(DataParallel):
    by_block = True

    def __init__(self, store: ParameterStore, compiled: bool) -> None:
        super().__init__(store)
        self.compiled = compiled
        self._programs: dict[BlockGraph, _BlockPrograms] = {}
        self._shards: dict[FlatParameter, tf.Tensor] = {}
        self._loop_parts: list[SegmentedFunction] = []  # The traced loops refer to their functions.
        self._prefetcher = Prefetcher(store)

    @contextlib.contextmanager
    def unsharded(self, buffers: Sequence[tf.Tensor]) -> Iterator[Sources]:
        """For a block, the tape watches this replica's shard, whose gradient arrives reduce-scattered."""
        variables = self.store.variables
        self._shards = {flat: variables[flat].value() for flat in variables if flat.block and flat.trains}
        try:
            with super().unsharded(buffers) as sources:
                yield sources | {flat: [shard] for flat, shard in self._shards.items()}
        finally:
            self._shards = {}
            self._prefetcher.reset()

    def start_pass(self, blocks: Sequence[Block], recompute: bool = False) -> Callable[[BlockCall], Any]:
        """It always recomputes, since saved activations would keep the gathered weights alive."""
        blocks_above = (block.scope.path for block in blocks[1:])
        below: str | None = None

        def run_block(call: BlockCall) -> Any:
            nonlocal below
            results = self._run_block(call, below, next(blocks_above, None))
            # The backward pass ends above the frozen layers, so it must not prefetch one of them.
            has_backward = any(map(needs_gradient, tensors_in(results)))
            below = call.block.scope.path if has_backward else None
            return results

        return run_block

    def _run_block(self, call: BlockCall, below: str | None, above: str | None) -> Any:
        """Runs one block: all-gather and forward, then later all-gather, backward and reduce-scatter.

        The forward pass prefetches the block `above`, and the backward pass the one `below`.
        """
        path = call.block.scope.path
        prefetcher = self._prefetcher
        flats = prefetcher.flats_of(path)
        weights = [tf.TensorSpec([parameter.size], parameter.dtype) for parameter in call.parameters]
        shards = [self._shards[flat] for flat in flats if flat.trains]
        is_recorded = any(map(needs_gradient, shards))
        trained = [is_recorded and parameter.trains for parameter in call.parameters]
        graph = call.graph(weights, trained, in_xla_context())
        if graph not in self._programs:
            self._programs[graph] = _BlockPrograms(call, graph, flats, self.compiled)
        programs = self._programs[graph]
        # Keep these ops out of the surrounding XLA program, so that all layers reuse the same two.
        outside_xla = uncompiled if self.compiled else contextlib.nullcontext
        with outside_xla():
            inputs = graph.inputs_of(call)

        def forward() -> list[tf.Tensor]:
            with record.stop_recording():
                buffers = prefetcher.gather(path, above, tensors_in(call.arguments)[0])
                outputs = programs.forward(buffers, inputs)
            prefetcher.release(outputs[0])
            return outputs

        def backward(*gradients: tf.Tensor) -> list[tf.Tensor | None]:
            if any(map(needs_gradient, [*shards, *inputs])):
                raise UserError(
                    'This loss holds a gradient of the model, which sharding "full" cannot differentiate. '
                    'Set Hardware.sharding="optimizer" or "none".'
                )
            upstream = [tf.convert_to_tensor(each) for each in gradients]
            with outside_xla():
                # Without the barrier, the second pass could start early and hold its activations meanwhile.
                held = optimization_barrier(*inputs, *upstream)
                buffers = prefetcher.gather(path, below, held[-1])
                buffer_gradients, input_gradients = programs.backward(
                    buffers, held[: len(inputs)], held[len(inputs) :]
                )
                found = [*map(self.collectives.reduce_scatter, buffer_gradients), *input_gradients]
                # The barrier delays the previous block until this one's unsharded gradients are freed.
                finished = optimization_barrier(*tensors_in(found))
            prefetcher.release(finished[-1])
            return with_tensors(found, finished)

        differentiable = tf.custom_gradient(lambda *_: (forward(), backward))
        with outside_xla():
            outputs = differentiable(*shards, *inputs) if graph.passes else forward()
        return with_tensors(graph.results, outputs)

    def for_loop(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """XLA cannot compile a loop that holds collectives, so it compiles the work between them."""
        if not self.compiled:
            return function
        self._loop_parts.append(SegmentedFunction(function))
        return self._loop_parts[-1]

    def any_replica(self, flag: tf.Tensor) -> tf.Tensor:
        return self.collectives.all_reduce(tf.cast(flag, tf.float32)[None])[0] > 0
