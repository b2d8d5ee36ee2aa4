"""What each replica does in a sharded step: gather weights, keep its part of the gradients, update that."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.engine.objective import Objective, SpanningObjective
from trainer.engine.replicas import ReplicaFunction
from trainer.engine.step import Figures, Requests, Step
from trainer.engine.train_step import Sums, accumulated
from trainer.models.transformer import Transformer
from trainer.optim.updater import Outcome, dense_gradients
from trainer.runtime.devices import Runtime
from trainer.sharding.lending import ShardLender, joined, lent
from trainer.sharding.updater import ShardUpdater
from trainer.tasks.base import Task


def with_lent_weights(function: Callable[[Any], Any], lender: ShardLender) -> Callable[[Any], Any]:
    """For a pass that needs no gradients. The result holds collectives, so it cannot be compiled whole."""

    def run(wholes: list[tf.Tensor], argument: Any) -> Any:
        with lent(lender.for_the_pass, wholes):
            return function(argument)

    return lambda argument: _compiled_if_whole(run, lender)(lender.gather(lender.for_the_pass), argument)


def _compiled_if_whole(function: Callable[..., Any], lender: ShardLender) -> Callable[..., Any]:
    compiles = lender.compiled and not lender.by_block
    return tf.function(function, jit_compile=True, autograph=False) if compiles else function


class ShardedStep:
    """Gradients come in the order of the updater's weights."""

    def __init__(
        self,
        task: Task,
        model: Transformer,
        updater: ShardUpdater,
        lender: ShardLender,
        runtime: Runtime,
        xla: bool,
    ) -> None:
        self.task = task
        self.model = model
        self.updater = updater
        self.lender = lender
        self.runtime = runtime
        self.xla = xla
        self.objective = Objective(task, model, updater.loss_scale)
        if task.spans_steps:
            compiled = lender.compiled and not lender.by_block
            self.objective = SpanningObjective(task, model, updater.loss_scale, lender.exchange, compiled)
        # One function holds every collective. TensorFlow matches those in a loop by the loop's name,
        # so replicas that each traced their own loop would wait for each other for ever.
        self.traced_gradients = ReplicaFunction(self._gradients, runtime, xla=False)
        self.traced_update = ReplicaFunction(self._update, runtime, xla)

    def __call__(self, step: Step, requests: Requests) -> Figures:
        gradients, squares, losses, requests = self.traced_gradients(step, requests)
        return Figures(losses, requests, self.traced_update(gradients, squares, step.learning_rate))

    def _update(self, gradients: list[tf.Tensor], squares: tf.Tensor, learning_rate: tf.Tensor) -> Outcome:
        return self.updater.apply(gradients, learning_rate, self.xla, squares)

    def _gradients(self, step: Step, requests: Requests) -> tuple[Any, ...]:
        """This replica's gradients; and over all replicas their sum of squares, the losses and requests."""
        exchange = self.lender.exchange
        step, known = self.objective.prepared(step, with_lent_weights(self.objective.table_part, self.lender))
        sums = self._by_block(step) if self.lender.by_block else self._all_at_once(step)
        gradients, losses = sums.plus(known)
        count = len(self.updater.bundles)
        of_parts = gradients[:count]
        of_whole = [exchange.sum(gradient) for gradient in gradients[count:]]
        scalars = (_squares(of_parts), losses, requests)
        totals = exchange.sum(tf.stack(tf.nest.flatten(scalars)))
        squares, losses, requests = tf.nest.pack_sequence_as(scalars, tf.unstack(totals))
        return of_parts + of_whole, squares + _squares(of_whole), losses, requests

    def _all_at_once(self, step: Step) -> Sums:
        """Weights are gathered, and gradients scattered, once for all the micro-batches."""
        wholes = self.lender.gather(
            self.lender.for_the_pass, after=step.pull if tf.is_tensor(step.pull) else None
        )
        exchanges = self.objective.exchanges_within(step)
        sums_of = self._sums_of if exchanges else _compiled_if_whole(self._sums_of, self.lender)
        shapes = [[bundle.size] for bundle in self.updater.bundles.values()]
        shapes += [weight.shape for weight in self.updater.whole.values()]
        return self._scattered(accumulated(lambda micro_batch: sums_of(wholes, micro_batch), step, shapes))

    def _by_block(self, step: Step) -> Sums:
        """No whole weight or gradient outlives a micro-batch."""

        def sums_of(micro_batch: Step) -> Sums:
            wholes = self.lender.gather(self.lender.for_the_pass, after=micro_batch.examples["tokens/ids"])
            return self._scattered(self._sums_of(wholes, micro_batch))

        return accumulated(sums_of, step, [weight.shape for weight in self.updater.weights.values()])

    def _sums_of(self, wholes: list[tf.Tensor], micro_batch: Step) -> Sums:
        """Gradients of what was lent for the pass are whole. Those lent by block are scattered already."""
        lender = self.lender
        own = list(self.updater.whole.values())
        with lent(lender.for_the_pass, wholes) as weights, tf.GradientTape() as tape:
            tape.watch(list(weights.values()))
            with lender.watching(tape) as parts:
                objective, losses = self.objective(micro_batch)
        sources = (list(weights.values()), list(parts.values()), own)
        of_lent, of_parts, of_own = tape.gradient(objective, sources)
        found = dict(zip(weights, map(joined, weights, of_lent, weights.values()), strict=True))
        found |= zip(parts, dense_gradients(of_parts, sources[1]), strict=True)
        in_order = [found[bundle] for bundle in self.updater.bundles.values()]
        return Sums(in_order + dense_gradients(of_own, own), losses)

    def _scattered(self, sums: Sums) -> Sums:
        gradients = list(sums.gradients)
        for index, bundle in enumerate(self.updater.bundles.values()):
            if bundle in self.lender.for_the_pass:
                gradients[index] = self.lender.exchange.own_part_of_sum(gradients[index])
        return sums._replace(gradients=gradients)


def _squares(gradients: list[tf.Tensor]) -> tf.Tensor:
    return 2 * tf.add_n([tf.zeros([]), *map(tf.nn.l2_loss, gradients)])
