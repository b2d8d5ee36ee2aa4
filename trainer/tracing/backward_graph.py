"""A function's forward and backward pass as two graphs, which any number of callers can share.

TensorFlow derives such a pair for any tf.function, but its backward graph takes shapes and axes from the
forward one. XLA needs those at compile time. It would therefore take every input of the forward graph for a
constant, the weights included, and compile again at each step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from trainer.tracing.functions import TracedFunction, specs_of, tensors_in, with_tensors
from trainer.tracing.subgraphs import ancestors, dependencies, is_integer, ops_in_order, subgraph


def _saved_tensors(
    inputs: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor], gradients: Sequence[tf.Tensor], compiled: bool
) -> list[tf.Tensor]:
    """Finds the activations of the forward pass that the backward pass reads."""
    backward_ops = {tensor.op for tensor in upstream}
    for op in ops_in_order(inputs[0].graph):
        if not backward_ops.isdisjoint(dependencies(op)):
            backward_ops.add(op)
    arguments = {tensor.ref() for tensor in (*inputs, *upstream)}

    def is_saved(tensor: tf.Tensor) -> bool:
        # Under XLA the backward graph works its integers out again, and so knows them at compile time.
        is_repeated = tensor.op.type == "Const" or (compiled and is_integer(tensor))
        return not (is_repeated or tensor.op in backward_ops or tensor.ref() in arguments)

    return list(
        filter(is_saved, ancestors(gradients, lambda each: is_saved(each) or each.ref() in arguments))
    )


class ForwardAndBackward:
    """Both passes are traced together and then cut apart. The tensors that cross the cut are saved.

    `differentiated` says which of the flat inputs get a gradient.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        specs: tuple[Any, ...],
        differentiated: Sequence[bool],
        compiled: bool,
    ) -> None:
        self._function = function
        self._specs = specs
        self._differentiated = differentiated

        def both_passes(*inputs: tf.Tensor) -> None:
            results, upstream, gradients = self._trace(inputs)
            outputs = tensors_in(results)
            saved = _saved_tensors(inputs, upstream, tensors_in(gradients), compiled)
            self.results = specs_of(results)
            self._gradients = specs_of(gradients)
            self._forward = subgraph("forward", inputs, [*outputs, *saved], inlined=compiled)
            self._backward = subgraph(
                "backward", [*inputs, *saved, *upstream], tensors_in(gradients), inlined=compiled
            )

        # This reference keeps alive the functions and Python callbacks that the copied ops refer to.
        self._both_passes = TracedFunction(both_passes, tuple(tensors_in(specs)))

    def _trace(
        self, inputs: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor] | None = None
    ) -> tuple[Any, Sequence[tf.Tensor], list[tf.Tensor | None]]:
        """Traces both passes. Returns the results, the upstream gradients and the inputs' gradients."""
        sources = [
            each if wanted else None for each, wanted in zip(inputs, self._differentiated, strict=True)
        ]
        with tf.GradientTape() as tape:
            tape.watch(tensors_in(sources))
            results = self._function(*with_tensors(self._specs, inputs))
        outputs = tensors_in(results)
        if upstream is None:
            upstream = [tf.raw_ops.ZerosLike(x=output) for output in outputs]  # placeholders for `subgraph`
        found = tape.gradient(outputs, tensors_in(sources), list(upstream))
        dense = (None if each is None else tf.convert_to_tensor(each) for each in found)
        return results, upstream, with_tensors(sources, dense)

    def differentiable_backward(
        self, inputs: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor]
    ) -> list[tf.Tensor | None]:
        """For second derivatives, as in a gradient penalty: traces both passes again for an outer tape."""
        return self._trace(inputs, upstream)[2]

    def forward(self, inputs: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the outputs, and the activations saved for the backward pass."""
        tensors = self._forward.graph(*inputs)
        count = len(tensors_in(self.results))
        return tensors[:count], tensors[count:]

    def backward(
        self, inputs: Sequence[tf.Tensor], saved: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor]
    ) -> list[tf.Tensor | None]:
        """Each input's gradient, or None."""
        return with_tensors(self._gradients, self._backward.graph(*inputs, *saved, *upstream))

    def recompute_backward(
        self, inputs: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor]
    ) -> list[tf.Tensor | None]:
        _, saved = self.forward(inputs)
        return self.backward(inputs, saved, upstream)
