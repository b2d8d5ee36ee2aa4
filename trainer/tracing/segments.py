"""Compiles a function that holds collectives, as a program for each stretch between them.

XLA cannot take TensorFlow's collectives. Left uncompiled, the ops round them would be launched one by one,
and those on int32 would run on the host, with a copy each way and a wait for the card.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from trainer.tracing.functions import (
    TracedFunction,
    is_marked_uncompiled,
    specs_of,
    tensors_in,
    traced_for_xla,
    with_tensors,
)
from trainer.tracing.subgraphs import GraphCopy, ancestors, dependencies, is_integer, ops_in_order, subgraph

# Each segment recomputes the results of these ops, since passing them between programs would copy them.
_RECOMPUTED = {"SplitV", "Bitcast", "Reshape", "Cast"}


@dataclass(eq=False)
class _Segment:
    ops: set[tf.Operation] = field(default_factory=set)
    fetches: dict[Any, tf.Tensor] = field(default_factory=dict)  # what later ops need of it, by reference


def _is_uncompiled(op: tf.Operation) -> bool:
    """Collectives and reads of variables are stateful. A constant is also copied into each segment.

    A program can neither take nor give the lists that a loop keeps for its gradient.
    """
    has_lists = any(tensor.dtype == tf.variant for tensor in (*op.inputs, *op.outputs))
    return op.op_def.is_stateful or op.type == "Const" or has_lists or is_marked_uncompiled(op)


def _split_into_segments(graph: Any) -> list[tf.Operation | _Segment]:
    """The ops in the order of their tracing. A segment ends where an op outside it needs one of its own."""
    arguments = {tensor.op for tensor in graph.inputs}
    order: list[tf.Operation | _Segment] = []
    segment = _Segment()
    for op in ops_in_order(graph):
        if op in arguments:
            continue
        if not _is_uncompiled(op):
            segment.ops.add(op)
            continue
        if not segment.ops.isdisjoint(dependencies(op)):
            order.append(segment)
            segment = _Segment()
        order.append(op)
    return [*order, segment]


class SegmentedFunction:
    """It is traced anew at each call. Equal programs get equal names later, and are then compiled once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._traces: list[TracedFunction] = []  # the copied ops refer to their functions

    def __call__(self, *arguments: Any) -> Any:
        def for_xla(*given: Any) -> Any:
            with traced_for_xla():
                return self.function(*given)

        whole = TracedFunction(for_xla, specs_of(arguments))
        self._traces.append(whole)
        graph = whole.graph.graph
        order = _split_into_segments(graph)
        feeds = _connect(order, graph.outputs)
        copy = GraphCopy(graph.inputs, [*tensors_in(arguments), *whole.graph.captured_inputs])
        for item in order:
            if not isinstance(item, _Segment):
                copy.add(item)
            elif fetches := list(item.fetches.values()):
                program = subgraph("segment", feeds[item], fetches, xla=True)
                results = program.graph(*(copy[tensor] for tensor in feeds[item]))
                copy.substitute(fetches, results)
                copy.ops |= dict.fromkeys(item.ops, results[0].op)
        return with_tensors(whole.results, [copy[tensor] for tensor in graph.outputs])


def _connect(
    order: list[tf.Operation | _Segment], outputs: list[tf.Tensor]
) -> dict[_Segment, list[tf.Tensor]]:
    """Fills in each segment's fetches, and gives its feeds."""
    owner = {op: item for item in order if isinstance(item, _Segment) for op in item.ops}

    def fetch(tensors: Any) -> None:
        for tensor in tensors:
            if tensor.op in owner:
                owner[tensor.op].fetches[tensor.ref()] = tensor

    fetch(outputs)
    feeds = {}
    for item in reversed(order):
        if not isinstance(item, _Segment):
            fetch(item.inputs)
            continue

        def is_fed(tensor: tf.Tensor, segment: _Segment = item) -> bool:
            if tensor.op not in owner:
                return tensor.op.type != "Const"
            return owner[tensor.op] is not segment and not (
                tensor.op.type in _RECOMPUTED or is_integer(tensor)
            )

        feeds[item] = list(filter(is_fed, ancestors(item.fetches.values(), is_fed)))
        fetch(feeds[item])
    return feeds
