"""Names a graph's functions after their content, so that the compilation cache knows them again.

TensorFlow numbers functions from a counter that every tensor advances, and keys its cache by their names.
A resumed job would therefore never find a program of its first start.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

# These hold the same counter, and matter only while gradients are being traced.
_NUMBERED_ATTRIBUTES = (
    "_gradient_op_type",
    "forward_function_name",
    "backward_function_name",
    "_user_specified_name",
)


class StablyNamed:
    """A copy of a concrete function, and of all that it calls. It takes and gives flat lists of tensors."""

    def __init__(self, original: Any) -> None:
        self._original = original  # it keeps the variables and Python callbacks alive
        self._captured = list(original.captured_inputs)
        self._output_count = len(original.outputs)
        self._copies: dict[str, AtomicFunction] = {}  # TensorFlow drops a function with its last such object
        self.name = self._copy(original.name.decode())

    def _copy(self, name: str) -> bytes:
        if name in self._copies:
            return self._copies[name].name
        definition = context.context().get_function_def(name)
        definition.signature.name = ""
        for holder in (definition, *definition.arg_attr.values(), *definition.node_def):
            for attribute in _NUMBERED_ATTRIBUTES:
                holder.attr.pop(attribute, None)
        for node in definition.node_def:
            node.ClearField("experimental_debug_info")
            for value in node.attr.values():
                for callee in [value.func] if value.HasField("func") else value.list.func:
                    callee.name = self._copy(callee.name)
        digest = hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()
        definition.signature.name = re.sub(r"_\d+", "", name) + "_" + digest[:24]
        self._copies[name] = AtomicFunction(definition.signature.name, context.context(), function_type=None)
        if not context.context().has_function(definition.signature.name):
            context.context().add_function_def(definition)
        return self._copies[name].name

    def __call__(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return context.context().call_function(self.name, [*tensors, *self._captured], self._output_count)
