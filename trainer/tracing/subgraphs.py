"""Copying part of a traced graph into a function of its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from trainer.tracing.functions import TracedFunction, specs_of


def is_integer(tensor: tf.Tensor) -> bool:
    """Such a tensor may be a shape or an axis, which XLA must know at compile time."""
    return tensor.dtype in (tf.int32, tf.int64)


def ops_in_order(graph: tf.Graph) -> list[tf.Operation]:
    """Sorts ops topologically. Tracing order is not enough, as a loop's gradient adds inputs to the loop."""
    ordered: dict[tf.Operation, None] = {}
    pending = graph.get_operations()[::-1]
    while pending:
        op = pending[-1]
        missing = [each for each in dependencies(op) if each not in ordered]
        if missing:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def dependencies(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def ancestors(tensors: Iterable[tf.Tensor], is_given: Callable[[tf.Tensor], bool]) -> list[tf.Tensor]:
    """Returns the tensors and everything they depend on. The walk includes but stops at given tensors."""
    found = {}
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor.ref() not in found:
            found[tensor.ref()] = tensor
            pending += () if is_given(tensor) else tensor.op.inputs
    return list(found.values())


class GraphCopy:
    """Copies ops from another graph into the one being traced, and maps their tensors to the copies."""

    def __init__(self, originals: Sequence[tf.Tensor], stand_ins: Sequence[tf.Tensor]) -> None:
        self._tensors: dict[Any, tf.Tensor] = {}
        self.ops: dict[tf.Operation, tf.Operation] = {}
        self.substitute(originals, stand_ins)

    def __getitem__(self, original: tf.Tensor) -> tf.Tensor:
        return self._tensors[original.ref()]

    def substitute(self, originals: Sequence[tf.Tensor], stand_ins: Sequence[tf.Tensor]) -> None:
        for original, stand_in in zip(originals, stand_ins, strict=True):
            self._tensors.setdefault(original.ref(), stand_in)

    def add(self, op: tf.Operation) -> None:
        """Its inputs must have been copied or substituted."""
        inputs = [self[tensor] for tensor in op.inputs]
        dtypes = [tensor.dtype for tensor in op.outputs]
        # A colocation names an op that may not have been copied.
        attributes = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
        with tf.control_dependencies([self.ops[each] for each in op.control_inputs if each in self.ops]):
            copy = tf.compat.v1.get_default_graph().create_op(
                op.type, inputs, dtypes, name=op.name, attrs=attributes
            )
        for original, output in zip(op.outputs, copy.outputs, strict=True):
            output.set_shape(original.shape)
        self.ops[op] = copy
        self.substitute(op.outputs, copy.outputs)


def subgraph(
    name: str, feeds: Sequence[tf.Tensor], fetches: Sequence[tf.Tensor], **options: bool
) -> TracedFunction:
    """The ops between the feeds and the fetches. `options` are those of a TracedFunction."""
    fed = {tensor.ref() for tensor in feeds}
    between = ancestors(fetches, lambda tensor: tensor.ref() in fed)
    needed = {tensor.op for tensor in between if tensor.ref() not in fed}

    def copy_ops(*tensors: tf.Tensor) -> list[tf.Tensor]:
        copy = GraphCopy(feeds, tensors)
        for op in ops_in_order(fetches[0].graph):
            if op in needed:
                copy.add(op)
        return [copy[tensor] for tensor in fetches]

    copy_ops.__name__ = name
    return TracedFunction(copy_ops, tuple(specs_of(list(feeds))), **options)
