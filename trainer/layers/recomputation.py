"""Keeps only a function's inputs for the backward pass, and runs it again there."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util


def recomputed(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """As tf.recompute_grad, whose second pass XLA can recognise and merge with the first, saving nothing."""
    if not control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        return tf.recompute_grad(function)

    @tf.custom_gradient
    def run(*inputs: tf.Tensor) -> Any:
        with record.stop_recording():
            result = function(*inputs)

        def backward(upstream: tf.Tensor, variables: list[tf.Variable] | None = None) -> Any:
            # Behind the barrier the inputs are new values, which exist only once the gradient does.
            upstream, *held = xla.optimization_barrier(tf.convert_to_tensor(upstream), *inputs)
            with tf.GradientTape() as tape:
                tape.watch(held)
                again = function(*held)
            gradients = tape.gradient(again, (held, list(variables or ())), upstream, "zero")
            return gradients if variables else gradients[0]

        return result, backward

    return run
