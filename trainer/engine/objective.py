"""What a micro-batch's gradient is taken of. That depends on whether the loss spans the whole step."""

import tensorflow as tf

from trainer.engine.step import Step
from trainer.layers.dropout import Noise
from trainer.models.transformer import Transformer
from trainer.optim.loss_scale import LossScale
from trainer.parallel.collectives import Collectives
from trainer.tasks.base import MEASURE, Task

Losses = dict[str, tf.Tensor]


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


class SpanningObjective(Objective):
    """Every micro-batch adds its part to one table, of which the loss is a function.

    With several micro-batches, a first pass fills the table and keeps no activations. The second runs each
    again, with the same dropout, against the table's gradient. Every replica computes the whole loss.
    """

    def __init__(
        self, task: Task, model: Transformer, loss_scale: LossScale, collectives: Collectives
    ) -> None:
        super().__init__(task, model, loss_scale)
        self.collectives = collectives

    def table_part(self, micro_batch: Step) -> tf.Tensor:
        batch = micro_batch.examples
        return self.task.table_part(
            self.task.forward(self.model, batch, Noise(micro_batch.dropout_key)), batch
        )

    def _of_table(self, table: tf.Tensor, step: Step) -> tuple[tf.Tensor, Losses]:
        return self._weighed(self.task.table_losses(table), step)

    def __call__(self, micro_batch: Step) -> tuple[tf.Tensor, Losses]:
        if tf.is_tensor(micro_batch.pull):
            nothing = {term: tf.zeros([]) for term in micro_batch.share_of}
            return tf.reduce_sum(self.table_part(micro_batch) * micro_batch.pull), nothing
        replicas = self.collectives.replicas
        if replicas == 1:
            return self._of_table(self.table_part(micro_batch), micro_batch)
        own = self.table_part(micro_batch)
        others = tf.stop_gradient(self.collectives.all_reduce(tf.stop_gradient(own)) - own)
        objective, losses = self._of_table(own + others, micro_batch)
        return objective, {term: loss / replicas for term, loss in losses.items()}  # which are summed later

    def table_gradient(self, table: tf.Tensor, step: Step) -> tuple[tf.Tensor, Losses]:
        """Between the two passes: the gradient of the whole table, and the whole step's losses."""
        with tf.GradientTape() as tape:
            tape.watch(table)
            objective, losses = self._of_table(table, step)
        return tf.convert_to_tensor(tape.gradient(objective, table)), losses
