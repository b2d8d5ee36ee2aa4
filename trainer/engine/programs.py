"""Tracing a function of the replicas' inputs, compiling it, and running it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.engine.packed import Inputs, Packed
from trainer.engine.replicas import run_on_first_replica, run_on_replicas
from trainer.engine.stable_names import StablyNamed
from trainer.kernels import KernelError
from trainer.models.transformer import Transformer
from trainer.runtime import compilation_cache, host_collectives, out_of_memory
from trainer.runtime.devices import Runtime
from trainer.tracing.functions import tensors_in, with_tensors
from trainer.tracing.gradient_registry import gradients_owned_by

logger = logging.getLogger("trainer")

PROGRESS_SECONDS = 30

# Calls a replica's function on the replicas, given each one's arguments, and gives their results.
Run = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], list[Any]]


@dataclass(eq=False)
class Program:
    """Runs `function(run, packed, *extras)` on the devices' host, with a `Packed` for each replica.

    `dry_run` opens a scope in which each replica can run alone, with no lasting effect.
    """

    title: str
    function: Callable[..., Any]
    model: Transformer
    runtime: Runtime
    xla: bool
    dry_run: Callable[[], contextlib.AbstractContextManager[None]]

    def __post_init__(self) -> None:
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._compiled: set[tuple[Any, ...]] = set()

    def __call__(self, inputs: Inputs, *extras: Any) -> Any:
        """Each of `extras` is None, a NumPy array or a list of tensors."""
        key = (inputs.fields, inputs.shape, *(each is None for each in extras))
        tensors = self._flat_tensors(inputs, extras)
        if key in self._graphs:
            return self._graphs[key](tensors)
        # Another count of micro-batches takes another graph, but that calls the same compiled programs.
        programs = (inputs.fields, inputs.shape[-2:-1] == (1,))
        is_compiling = self.xla and programs not in self._compiled
        self._compiled.add(programs)
        with _reporting_progress(self._describe(inputs)) if is_compiling else contextlib.nullcontext():
            if is_compiling:
                self._run_without_collectives(inputs, extras, tensors)
            self._graphs[key] = self.trace(inputs, *extras)
            return self._graphs[key](tensors)

    def _run_without_collectives(
        self, inputs: Inputs, extras: Sequence[Any], tensors: list[tf.Tensor]
    ) -> None:
        """Dry-runs a new program, to fill the compilation cache and to run out of memory safely."""
        runtime = self.runtime
        runs = []
        has_several_cards = runtime.kind == "GPU" and len(runtime.local_replicas) > 1
        # Each card compiles for itself, unless it finds in the cache what the first has compiled.
        if has_several_cards and compilation_cache.cache_is_on():
            runs.append(run_on_first_replica)
        # A failure inside a collective hides its cause on other cards, and ends other workers for good.
        if has_several_cards or runtime.workers > 1:
            runs.append(run_on_replicas)
        for run in runs:
            with out_of_memory.shared_with_workers(runtime), self.dry_run():
                self.trace(inputs, *extras, run=run)(tensors)

    def _flat_tensors(self, inputs: Inputs, extras: Sequence[Any]) -> list[tf.Tensor]:
        tensors: list[Any] = []
        for argument in (inputs.buffers, inputs.dimensions, *extras):
            if argument is not None:
                tensors += argument if isinstance(argument, list) else [argument]
        return [each if isinstance(each, tf.Tensor) else self._copy_to_host(each) for each in tensors]

    def _copy_to_host(self, array: np.ndarray) -> tf.Tensor:
        with tf.device(self.runtime.host_device or "/device:CPU:0"):
            return tf.constant(array)

    def trace(
        self, inputs: Inputs, *extras: Any, run: Callable[..., list[Any]] = run_on_replicas
    ) -> "_Graph":
        """If a fused kernel cannot serve this model, it traces again with plain ops in its place."""
        runtime = self.runtime
        on_tpu = runtime.kind == "TPU"
        shape = (runtime.replicas, *inputs.shape) if on_tpu else inputs.shape
        buffer_specs = [tf.TensorSpec(shape, tf.uint32)] * len(inputs.buffers)
        specs = (buffer_specs, *tf.nest.map_structure(_make_spec, (inputs.dimensions, *extras)))

        def program(*tensors: tf.Tensor) -> Any:
            buffers, dimensions, *others = with_tensors(specs, tensors)
            by_replica = tf.unstack(buffers[0]) if on_tpu else buffers
            packed = [Packed(inputs.fields, each, dimensions) for each in by_replica]
            return self.function(lambda *given: run(runtime, *given), packed, *others)

        while True:
            try:
                with tf.device(runtime.host_device), gradients_owned_by(self):
                    graph = tf.function(program, autograph=False).get_concrete_function(*tensors_in(specs))
                return _Graph(graph, runtime.host_device, has_stable_names=self.xla and not on_tpu)
            except (KernelError, RuntimeError) as raised:
                error = _find_kernel_error(raised)
                if error is None:
                    raise
                logger.warning(
                    "Going on without our GPU kernel for %s, which is slower: %s.", error.kernel, error
                )
                self.model.operations = self.model.operations.without(error.kernel)

    def _describe(self, inputs: Inputs) -> str:
        rows, length = next(field.shape for field in inputs.fields if field.name == "tokens/ids")
        return f"{self.title} for {rows} x {length} tokens"


def _find_kernel_error(error: BaseException | None) -> KernelError | None:
    """Keras replaces an error that leaves a layer with a RuntimeError, whose context is the original."""
    while error is not None and not isinstance(error, KernelError):
        error = error.__context__
    return error


def _make_spec(array: Any) -> tf.TensorSpec | None:
    return None if array is None else tf.TensorSpec(array.shape, array.dtype)


class _Graph:
    def __init__(self, concrete: Any, device: str | None, has_stable_names: bool) -> None:
        self.concrete = concrete
        self.device = device
        self._stably_named = StablyNamed(concrete) if has_stable_names else None

    def __call__(self, tensors: list[tf.Tensor]) -> Any:
        with host_collectives.waiting():
            if not self._stably_named:
                with tf.device(self.device):
                    # The public call would check each argument against the signature again.
                    return self.concrete._call_flat(tensors, self.concrete.captured_inputs)
            outputs = self._stably_named(tensors)
        results = self.concrete.structured_outputs
        return outputs[0] if tf.is_tensor(results) else tf.nest.pack_sequence_as(results, outputs)


@contextlib.contextmanager
def _reporting_progress(work: str) -> Iterator[None]:
    started = time.monotonic()
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(PROGRESS_SECONDS):
            logger.info("Still compiling, after %.0f s", time.monotonic() - started)

    logger.info("Compiling %s", work)
    threading.Thread(target=report, name="compiling", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
