"""The objective that each micro-batch differentiates: its own loss, or a GradCache surrogate."""

import tensorflow as tf

from trainer.engine.step import Step
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.optim.loss_scale import LossScale
from trainer.parallel.collectives import Collectives
from trainer.tasks.base import MEASURE, Losses, Task
from trainer.tasks.parts import GradCache, get_part


class Objective:
    """For a loss that is a sum over examples."""

    def __init__(self, task: Task, model: Transformer, loss_scale: LossScale) -> None:
        self.task = task
        self.model = model
        self.loss_scale = loss_scale

    def __call__(self, micro_batch: Step) -> tuple[tf.Tensor, Losses]:
        """Returns the scaled objective, and the micro-batch's part of each loss term."""
        noise = DropoutRng(micro_batch.dropout_key)
        # The loss over a vocabulary takes its gradient in the forward pass, so it needs its weight then.
        weights = {term: weight * self.loss_scale.scale for term, weight in micro_batch.loss_weights.items()}
        batch = Batch(micro_batch.examples).with_loss_weights(weights)
        hidden = self.task.forward(self.model, batch, noise)
        return self._weigh_losses(self.task.losses(self.model, hidden, batch, noise), micro_batch)

    def _weigh_losses(self, sums: Losses, step: Step) -> tuple[tf.Tensor, Losses]:
        losses = {term: tf.reshape(sums[term] * weight, []) for term, weight in step.loss_weights.items()}
        trained = [loss for term, loss in losses.items() if not term.startswith(MEASURE)]
        return tf.add_n(trained) * self.loss_scale.scale, losses


class GradCacheObjective(Objective):
    """GradCache, for a contrastive loss whose negatives span all micro-batches of all replicas.

    With several micro-batches, a first pass computes all embeddings and keeps no activations. The loss's
    gradient for those embeddings is cached. A second pass runs each micro-batch again, with the same dropout,
    and backpropagates its part of that gradient. Every replica computes the whole loss.
    """

    def __init__(
        self, task: Task, model: Transformer, loss_scale: LossScale, collectives: Collectives
    ) -> None:
        super().__init__(task, model, loss_scale)
        self.contrastive = get_part(task, GradCache)
        self.collectives = collectives

    def step_embeddings(self, micro_batch: Step) -> tf.Tensor:
        batch = Batch(micro_batch.examples)
        hidden = self.task.forward(self.model, batch, DropoutRng(micro_batch.dropout_key))
        return self.contrastive.step_embeddings(hidden, batch)

    def _compute_losses(self, embeddings: tf.Tensor, step: Step) -> tuple[tf.Tensor, Losses]:
        return self._weigh_losses(self.contrastive.contrastive_losses(embeddings), step)

    def __call__(self, micro_batch: Step) -> tuple[tf.Tensor, Losses]:
        own = self.step_embeddings(micro_batch)
        if tf.is_tensor(micro_batch.cached_gradient):
            no_losses = {term: tf.zeros([]) for term in micro_batch.loss_weights}
            return tf.reduce_sum(own * micro_batch.cached_gradient), no_losses
        replicas = self.collectives.replicas
        if replicas == 1:
            return self._compute_losses(own, micro_batch)
        others = tf.stop_gradient(self.collectives.all_reduce(tf.stop_gradient(own)) - own)
        objective, losses = self._compute_losses(own + others, micro_batch)
        # Each replica has the whole loss, and the step will sum theirs.
        return objective, {term: loss / replicas for term, loss in losses.items()}

    def embeddings_gradient(self, embeddings: tf.Tensor, step: Step) -> tuple[tf.Tensor, Losses]:
        """Between the two passes: the gradient to cache, and the whole step's losses."""
        with tf.GradientTape() as tape:
            tape.watch(embeddings)
            objective, losses = self._compute_losses(embeddings, step)
        return tf.convert_to_tensor(tape.gradient(objective, embeddings)), losses
