"""Puts sharded weights together inside a replica's program, for as long as the model needs them."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from trainer.layers.parameters import Parameter
from trainer.models.lender import Lender
from trainer.optim.updater import dense_gradients
from trainer.sharding.bundles import Bundle
from trainer.sharding.shards import Shards


@contextlib.contextmanager
def _standing_for(parameters: Sequence[Parameter], tensors: Sequence[tf.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for parameter, tensor in zip(parameters, tensors, strict=True):
            stack.enter_context(parameter.variable.standing_for(tensor))
        yield


@contextlib.contextmanager
def lent(bundles: Sequence[Bundle], wholes: Sequence[tf.Tensor]) -> Iterator[dict[Bundle, list[tf.Tensor]]]:
    """While it is open, the model reads its weights from `wholes`. Gives the tensors of those that train."""
    # Widened again, so that a weight's gradient is summed in float32. XLA drops the round trip.
    values = {
        bundle: [tf.cast(each, bundle.stored_as) for each in bundle.split(whole)]
        for bundle, whole in zip(bundles, wholes, strict=True)
    }
    with _standing_for(_parameters_of(bundles), tf.nest.flatten(list(values.values()))):
        yield {bundle: tensors for bundle, tensors in values.items() if bundle.trains}


def _parameters_of(bundles: Sequence[Bundle]) -> list[Parameter]:
    return [parameter for bundle in bundles for parameter in bundle.parameters]


def joined(bundle: Bundle, gradients: Sequence[Any], weights: Sequence[tf.Tensor]) -> tf.Tensor:
    return bundle.join(dense_gradients(gradients, weights))


class ShardLender(Lender):
    """For the level "optimizer": the caller gathers every bundle, and lends them for a whole pass."""

    def __init__(self, shards: Shards, compiled: bool) -> None:
        self.shards = shards
        self.exchange = shards.exchange
        self.compiled = compiled
        self.for_the_pass = [bundle for bundle in shards.bundles if not (self.by_block and bundle.block)]

    def _of_block(self, block: str) -> list[Bundle]:
        return [bundle for bundle in self.shards.bundles if bundle.block == block]

    def load(self, value_of: Callable[[Parameter], np.ndarray], paths: Container[str]) -> None:
        for bundle, parts in self.shards.parts.items():
            if bundle.name in paths:
                self.shards.write(bundle, parts, value_of)

    def gather(self, bundles: Sequence[Bundle], after: tf.Tensor | None = None) -> list[tf.Tensor]:
        with tf.control_dependencies([] if after is None else [after]):
            parts = [tf.cast(self.shards.parts[bundle].value(), bundle.sent_as) for bundle in bundles]
        return [self.exchange.whole(part, after) for part in parts]

    @contextlib.contextmanager
    def watching(self, tape: tf.GradientTape) -> Iterator[dict[Bundle, tf.Tensor]]:
        """This replica's parts of what is lent by block. Their gradients come summed over all replicas."""
        yield {}

    def run_with_gradient(
        self, block: str, function: Callable[..., tf.Tensor], inputs: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        """Recomputation finds a block's variables by itself, but gathered weights must be its arguments."""
        parameters = _parameters_of(self._of_block(block))

        def of_weights_too(*tensors: tf.Tensor) -> tf.Tensor:
            with _standing_for(parameters, tensors[len(inputs) :]):
                return function(*tensors[: len(inputs)])

        weights = [tf.convert_to_tensor(parameter.variable) for parameter in parameters]
        return super().run_with_gradient(block, of_weights_too, [*inputs, *weights])


class BlockLender(ShardLender):
    """For the level "full": a block's weights are gathered when it runs, and again for its backward pass."""

    by_block = True

    def __init__(self, shards: Shards, compiled: bool) -> None:
        super().__init__(shards, compiled)
        self._watched: dict[Bundle, tf.Tensor] = {}

    @contextlib.contextmanager
    def watching(self, tape: tf.GradientTape) -> Iterator[dict[Bundle, tf.Tensor]]:
        parts = self.shards.parts
        self._watched = {bundle: parts[bundle].value() for bundle in parts if bundle.block and bundle.trains}
        tape.watch(list(self._watched.values()))
        try:
            yield self._watched
        finally:
            self._watched = {}

    def anywhere(self, flag: tf.Tensor) -> tf.Tensor:
        return self.exchange.sum(tf.cast(flag, tf.float32)[None])[0] > 0

    def run(self, block: str, function: Callable[[], Any], after: tf.Tensor) -> Any:
        bundles = self._of_block(block)

        def forward(wholes: list[tf.Tensor]) -> Any:
            with lent(bundles, wholes):
                return function()

        with record.stop_recording():
            return self._compile(forward)(self.gather(bundles, after))

    def run_with_gradient(
        self, block: str, function: Callable[..., tf.Tensor], inputs: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        bundles = self._of_block(block)
        trained = [bundle for bundle in bundles if bundle in self._watched]

        def backward(upstream: tf.Tensor, wholes: list[tf.Tensor], held: list[tf.Tensor]) -> Any:
            with lent(bundles, wholes) as weights, tf.GradientTape() as tape:
                sources = (held, [weights[bundle] for bundle in trained])
                tape.watch(sources)
                again = function(*held)
            of_inputs, of_weights = tape.gradient(again, sources, upstream, "zero")
            return list(map(tf.convert_to_tensor, of_inputs)), list(
                map(joined, trained, of_weights, sources[1])
            )

        @tf.custom_gradient
        def through(*tensors: tf.Tensor) -> Any:
            held = list(tensors[: len(inputs)])

            def gradients(upstream: tf.Tensor) -> list[tf.Tensor]:
                upstream = tf.convert_to_tensor(upstream)
                # Without these, the second pass could start early and hold its activations meanwhile.
                upstream, *late = self.exchange.together(upstream, *held)
                of_inputs, of_wholes = self._compile(backward)(upstream, self.gather(bundles, upstream), late)
                of_parts = [self.exchange.own_part_of_sum(whole) for whole in of_wholes]
                # The block below starts only once this one's whole gradients are gone.
                return self.exchange.together(*of_inputs, *of_parts)

            return self.run(block, lambda: function(*held), after=held[0]), gradients

        return through(*inputs, *(self._watched[bundle] for bundle in trained))

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled function cannot hold TensorFlow's collectives, so each block is one of its own."""
        return tf.function(function, jit_compile=True, autograph=False) if self.compiled else function
