"""What a micro-batch's gradient is taken of. That depends on whether the loss spans the whole step."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from trainer.engine.step import Step
from trainer.layers.noise import Noise
from trainer.models.transformer import Transformer
from trainer.optim.loss_scale import LossScale
from trainer.runtime.exchange import Exchange
from trainer.tasks.base import MEASURE, Task

Losses = dict[str, tf.Tensor]
Total = TypeVar("Total")


def is_one_micro_batch(step: Step) -> bool:
    """Of a replica's part, while it is traced."""
    return step.examples["tokens/ids"].shape[0] == 1


def summed_over_micro_batches(part_of: Callable[[Step], Total], step: Step, nothing: Total) -> Total:
    def remain(index: tf.Tensor, total: Total) -> tf.Tensor:
        return index < step.micro_batches

    def add_next(index: tf.Tensor, total: Total) -> tuple[tf.Tensor, Total]:
        return index + 1, tf.nest.map_structure(tf.add, total, part_of(step.micro_batch(index)))

    return tf.while_loop(remain, add_next, (tf.constant(0), nothing), parallel_iterations=1)[1]


class Objective:
    """For a loss that is a sum over examples."""

    def __init__(self, task: Task, model: Transformer, loss_scale: LossScale) -> None:
        self.task = task
        self.model = model
        self.loss_scale = loss_scale

    def __call__(self, micro_batch: Step) -> tuple[tf.Tensor, Losses]:
        """What to take the gradient of, and the micro-batch's part of each loss term."""
        noise = Noise(micro_batch.dropout_key)
        # The loss over a vocabulary takes its gradient in the forward pass, so it needs its factor then.
        factors = {
            f"factors/{term}": share * self.loss_scale.scale for term, share in micro_batch.share_of.items()
        }
        batch = micro_batch.examples | factors
        hidden = self.task.forward(self.model, batch, noise)
        return self._weighed(self.task.losses(self.model, hidden, batch, noise), micro_batch)

    def _weighed(self, sums: Losses, step: Step) -> tuple[tf.Tensor, Losses]:
        losses = {term: tf.reshape(sums[term] * share, []) for term, share in step.share_of.items()}
        learnt = [loss for term, loss in losses.items() if not term.startswith(MEASURE)]
        return tf.add_n(learnt) * self.loss_scale.scale, losses

    def exchanges_within(self, step: Step) -> bool:
        """Whether a collective lies between the forward and the backward pass, which cannot be compiled."""
        return False

    def prepared(self, step: Step, part_of: Callable[[Step], tf.Tensor]) -> tuple[Step, Losses]:
        """The step for the pass that takes gradients, and the losses that are known before it."""
        return step, {}

    def table_part(self, micro_batch: Step) -> tf.Tensor:
        batch = micro_batch.examples
        return self.task.table_part(
            self.task.forward(self.model, batch, Noise(micro_batch.dropout_key)), batch
        )


class SpanningObjective(Objective):
    """Every micro-batch adds its part to one table, of which the loss is a function.

    With several micro-batches, a first pass fills the table and keeps no activations. The second runs each
    again, with the same dropout, against the table's gradient. Every replica computes the whole loss.
    """

    def __init__(
        self, task: Task, model: Transformer, loss_scale: LossScale, exchange: Exchange | None, compiled: bool
    ) -> None:
        super().__init__(task, model, loss_scale)
        self.exchange = exchange
        self.compiled = compiled

    def exchanges_within(self, step: Step) -> bool:
        return self.exchange is not None and is_one_micro_batch(step)

    def _of_table(self, table: tf.Tensor, step: Step) -> tuple[tf.Tensor, Losses]:
        objective, losses = self._weighed(self.task.table_losses(table), step)
        replicas = self.exchange.replicas if self.exchange else 1  # whose losses are added up later
        return objective, {term: loss / replicas for term, loss in losses.items()}

    def __call__(self, micro_batch: Step) -> tuple[tf.Tensor, Losses]:
        if tf.is_tensor(micro_batch.pull):
            nothing = {term: tf.zeros([]) for term in micro_batch.share_of}
            return tf.reduce_sum(self.table_part(micro_batch) * micro_batch.pull), nothing
        if self.exchange is None:
            return self._of_table(self.table_part(micro_batch), micro_batch)
        part_of: Any = self.table_part
        if self.compiled:  # TensorFlow then compiles its backward pass too
            part_of = tf.function(part_of, jit_compile=True, autograph=False)
        own = part_of(micro_batch)
        others = tf.stop_gradient(self.exchange.sum(tf.stop_gradient(own)) - own)
        return self._of_table(own + others, micro_batch)

    def prepared(self, step: Step, part_of: Callable[[Step], tf.Tensor]) -> tuple[Step, Losses]:
        if is_one_micro_batch(step):
            return step, {}
        table = summed_over_micro_batches(part_of, step, tf.zeros(self.task.table_shape(self.model.width)))
        if self.exchange:
            table = self.exchange.sum(table)
        with tf.GradientTape() as tape:
            tape.watch(table)
            objective, losses = self._of_table(table, step)
        return step._replace(pull=tf.convert_to_tensor(tape.gradient(objective, table))), losses
