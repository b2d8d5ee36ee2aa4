"""The hook through which a model runs its blocks, so that parallel/fsdp.py can gather their weights."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.layers.block import Block
from trainer.layers.block_graphs import BlockCall, run_with_gradient
from trainer.layers.parameters import Parameter
from trainer.tracing.functions import in_xla_context, needs_gradient, specs_of, with_tensors


class ParamGatherer:
    """These defaults suit a model whose weights are all unsharded while it runs."""

    by_block = False  # True under FSDP, where a block's weights exist only while it runs, or is next to run

    def load(self, value_of: Callable[[Parameter], np.ndarray], paths: Container[str]) -> None:
        """Sets the weights in `paths` to the values that `value_of` returns."""
        raise NotImplementedError("This model has not been placed on a device.")

    def start_pass(self, blocks: Sequence[Block], recompute: bool = False) -> Callable[[BlockCall], Any]:
        """Returns the function that runs a block. Call it once for each of `blocks`, in their order."""
        return functools.partial(_run_block, recompute=recompute)

    def for_loop(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Prepares the condition or the body of a loop that runs blocks."""
        return function

    def any_replica(self, flag: tf.Tensor) -> tf.Tensor:
        """Whether `flag` holds on any replica that shares weights, since those must leave a loop together."""
        return flag


def _run_block(call: BlockCall, recompute: bool) -> Any:
    weights = [parameter.values() for parameter in call.parameters]
    graph = call.graph(specs_of(weights), list(map(needs_gradient, weights)), in_xla_context())
    inputs = graph.inputs_of(call)
    if graph.passes:
        return with_tensors(graph.results, run_with_gradient(graph.passes, weights, inputs, recompute))
    return with_tensors(graph.results, graph.outputs([*weights, *inputs]))
