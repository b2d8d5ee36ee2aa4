"""Tracing functions of dataclasses that mix tensors and settings, which tf.function cannot take."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla as xla_ops
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util
from tensorflow.python.ops.control_flow_ops import XLAControlFlowContext
from tensorflow.python.util import deprecation

from trainer.tracing.python_stack import call_in_large_chunk

Value = TypeVar("Value")
_UNCOMPILED = "outside_xla_segments"


def in_xla_context() -> bool:
    """Whether XLA will compile what is being traced."""
    if _UNCOMPILED in tf.get_current_name_scope():
        return False
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


@contextlib.contextmanager
def traced_for_xla() -> Iterator[None]:
    """Makes `in_xla_context` true, for ops that are traced now but will be compiled later."""
    context = XLAControlFlowContext()
    context.Enter()
    try:
        yield
    finally:
        context.Exit()


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Marks ops that must stay outside the XLA programs when a function is compiled in segments."""
    return tf.name_scope(_UNCOMPILED)


def is_marked_uncompiled(op: tf.Operation) -> bool:
    return _UNCOMPILED in op.name


def optimization_barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """Returns the tensors, none usable until all are computed. XLA would optimise a plain identity away."""
    return list(xla_ops.optimization_barrier(*tensors) if in_xla_context() else tf.identity_n(tensors))


def needs_gradient(tensor: tf.Tensor) -> bool:
    """Whether a gradient tape is recording operations on this tensor."""
    return tensor.dtype.is_floating and record.should_record_backprop([tensor])


def _is_leaf(value: Any) -> bool:
    return isinstance(value, tf.TensorSpec) or hasattr(value, "__tf_tensor__")


def map_tensors(function: Callable[[Any], Any], value: Value) -> Value:
    """Applies `function` to each tensor or spec. A part that holds none is returned as the same object."""
    if _is_leaf(value):
        return function(value)
    if not tensors_in(value):
        return value
    mapped = functools.partial(map_tensors, function)
    if dataclasses.is_dataclass(value):
        fields = {name: mapped(field) for name, field in vars(value).items()}
        return dataclasses.replace(value, **fields)  # type: ignore[type-var]
    return tf.nest.map_structure(mapped, value)


def tensors_in(value: Any) -> list[Any]:
    """The tensors or specs, in the order in which `map_tensors` visits them."""
    if _is_leaf(value):
        return [value]
    if dataclasses.is_dataclass(value):
        parts = list(vars(value).values())
    else:
        parts = tf.nest.flatten(value) if tf.nest.is_nested(value) else []
    return [tensor for part in parts for tensor in tensors_in(part)]


def with_tensors(structure: Value, tensors: Iterable[Any]) -> Value:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), structure)


def specs_of(value: Value) -> Value:
    return map_tensors(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), value)


class TraceCache(Generic[Value]):
    """Caches traces by signature. A signature may hold lists and dicts, so it is compared, not hashed."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, Value]] = []

    def get(self, signature: Any, trace: Callable[[], Value]) -> Value:
        for known, traced in self._entries:
            if known == signature:
                return traced
        traced = trace()
        self._entries.append((signature, traced))
        return traced


class TracedFunction:
    """Traces a function of nested structures into a device-free graph with flat inputs and outputs.

    TensorFlow copies an `inlined` graph into each caller, and then optimises every copy separately.
    """

    def __init__(
        self, function: Callable[..., Any], specs: tuple[Any, ...], xla: bool = False, inlined: bool = True
    ) -> None:
        def of_flat_tensors(*tensors: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(None):
                results = map_tensors(tf.convert_to_tensor, function(*with_tensors(specs, tensors)))
            self.results = specs_of(results)
            return tensors_in(results)

        of_flat_tensors.__name__ = getattr(function, "__name__", "function").strip("_<>")
        attributes = None if inlined else {"_noinline": True}
        self.function = tf.function(
            of_flat_tensors, jit_compile=xla or None, autograph=False, experimental_attributes=attributes
        )
        # To warn of deprecated arguments, many ops would inspect their own signature at every call.
        with deprecation.silence():
            self.graph = call_in_large_chunk(self.function.get_concrete_function, *tensors_in(specs))

    def __call__(self, *arguments: Any) -> Any:
        return with_tensors(self.results, self.graph(*tensors_in(arguments)))
