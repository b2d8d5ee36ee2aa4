"""Differentiating a block's graph: from what its forward pass saved, or by running that pass again."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record

from trainer.tracing.backward_graph import ForwardAndBackward
from trainer.tracing.functions import in_xla_context, needs_gradient


def optimization_barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """Returns the tensors, none usable until all are computed. XLA would optimise a plain identity away."""
    return list(xla.optimization_barrier(*tensors) if in_xla_context() else tf.identity_n(tensors))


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
            held = optimization_barrier(*inputs, *upstream)
            return passes.recompute_backward([*weights, *held[: len(inputs)]], held[len(inputs) :])

        return outputs, backward

    return forward(*weights, *inputs)
