"""Traces each kind of block once. Its layers call that graph with their own weights and dropout keys."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from trainer.layers.block import Block
from trainer.layers.dropout import DropoutRng, hash_site
from trainer.layers.parameters import Parameter, are_adapters_enabled, bind_parameters
from trainer.tracing.backward_graph import ForwardAndBackward
from trainer.tracing.functions import (
    TraceCache,
    TracedFunction,
    needs_gradient,
    optimization_barrier,
    specs_of,
    tensors_in,
    traced_for_xla,
)


class BlockGraph:
    """One method of a block, traced as a graph that all layers of the same kind share.

    Its flat inputs are a layer's weights followed by `inputs_of(call)`. `passes` is None if no input needs a
    gradient.
    """

    def __init__(
        self, call: "BlockCall", weights: list[tf.TensorSpec], differentiated: list[bool], compiled: bool
    ) -> None:
        self._path = call.block.scope.path
        self._sites: list[str] = []

        def block(tensors: list[tf.Tensor], inputs: tuple[DropoutRng, Any], site_keys: tf.Tensor) -> Any:
            def site_key(scope: str) -> tf.Tensor:
                if scope not in self._sites:
                    self._sites.append(scope)
                return site_keys[self._sites.index(scope)]

            noise, arguments = inputs
            with bind_parameters(dict(zip(call.parameters, tensors, strict=True))):
                return call.method(call.block, replace(noise, site_key=site_key), *arguments)

        specs = (weights, specs_of(call.inputs), tf.TensorSpec([None], tf.uint32))
        self.passes: ForwardAndBackward | None = None
        with traced_for_xla() if compiled else contextlib.nullcontext():
            if any(differentiated):
                self.passes = ForwardAndBackward(block, specs, [*differentiated, False], compiled)
                self.results = self.passes.results
            else:
                self._inference = TracedFunction(block, specs, inlined=compiled)
                self.results = self._inference.results

    def inputs_of(self, call: "BlockCall") -> list[tf.Tensor]:
        """The call's tensors, and the hashes of this layer's dropout sites. A LoRA site includes a path."""
        sites = (call.noise.site + site.replace(self._path, call.block.scope.path) for site in self._sites)
        return [*call.tensors, tf.constant([hash_site(scope) for scope in sites], tf.uint32)]

    def outputs(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Runs the forward pass without keeping activations for a backward pass."""
        return self.passes.forward(inputs)[0] if self.passes else self._inference.graph(*inputs)


@dataclass(frozen=True)
class BlockCall:
    """A pending `method(block, noise, *arguments)`. The first argument is the block's input."""

    graphs: TraceCache[BlockGraph]  # shared by all blocks of the stack
    block: Block
    method: Callable[..., Any]
    noise: DropoutRng
    arguments: tuple[Any, ...]

    @cached_property
    def parameters(self) -> list[Parameter]:
        scope = self.block.scope
        return [each.held for path, each in scope.parameters.items() if path.startswith(scope.path)]

    @property
    def inputs(self) -> tuple[DropoutRng, tuple[Any, ...]]:
        return replace(self.noise, site=""), self.arguments

    @cached_property
    def tensors(self) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(each) for each in tensors_in(self.inputs)]

    def graph(self, weights: list[tf.TensorSpec], trained: list[bool], compiled: bool) -> BlockGraph:
        """Finds or traces the graph for this call. `trained` says which weights get a gradient."""
        names = [each.path.removeprefix(self.block.scope.path) for each in self.parameters]
        differentiated = [*trained, *map(needs_gradient, self.tensors)]
        # An adapter's scale is a constant in the graph, and may differ from layer to layer.
        lora = self.block.scope.lora
        sizes = lora and [lora.size_at(each.path.removesuffix("lora_a")) for each in self.parameters]
        block = (self.block.spec, names, sizes, are_adapters_enabled())
        kind = (self.method, block, compiled, differentiated, weights, specs_of(self.inputs))
        return self.graphs.get(kind, lambda: BlockGraph(self, weights, differentiated, compiled))


def _is_frozen_matrix(weight: tf.Tensor) -> bool:
    """No other weight is held in half precision."""
    return weight.dtype in (tf.float16, tf.bfloat16)


def run_with_gradient(
    passes: ForwardAndBackward, weights: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], recompute: bool
) -> Sequence[tf.Tensor]:
    """Runs a block's graph. `recompute` is gradient checkpointing: only the inputs are kept for backward."""

    @tf.custom_gradient
    def forward(*tensors: tf.Tensor) -> Any:
        with record.stop_recording():
            outputs, saved = passes.forward(tensors)

        def backward(*gradients: tf.Tensor) -> list[tf.Tensor | None]:
            upstream = [tf.convert_to_tensor(each) for each in gradients]
            if any(map(needs_gradient, tensors)):  # an outer tape would see `saved` as constants
                return passes.differentiable_backward(tensors, upstream)
            if not recompute:
                return passes.backward(tensors, saved, upstream)
            # The barrier hides that the inputs are the same, or XLA would reuse the first forward pass.
            # It may also join frozen matrices for one matmul, and would keep that copy for the second pass.
            held = iter(optimization_barrier(*filter(_is_frozen_matrix, weights), *inputs, *upstream))
            held_weights = [next(held) if _is_frozen_matrix(each) else each for each in weights]
            held_inputs = [next(held) for _ in inputs]
            return passes.recompute_backward([*held_weights, *held_inputs], list(held))

        return outputs, backward

    return forward(*weights, *inputs)
