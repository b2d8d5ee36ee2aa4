"""The objective that each micro-batch differentiates: its own loss, or its part of the whole step's."""

from typing import Any

import tensorflow as tf

from trainer.engine.expert_load import BALANCE_LOSS, EXPERT_LOAD
from trainer.engine.step import Step
from trainer.layers.dropout import DropoutRng
from trainer.layers.spec import ExpertsSpec
from trainer.models.batch import Batch
from trainer.models.routing import balance_loss, record_routing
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
        return self._weigh_losses(self._sum_losses(micro_batch)[0], micro_batch)

    def _forward(self, batch: Batch, micro_batch: Step) -> tuple[Any, tf.Tensor | None]:
        """Returns the task's result, and the sums of what the model's routers chose, if it has any."""
        noise = DropoutRng(micro_batch.dropout_key)
        if EXPERT_LOAD + "0" not in micro_batch.loss_weights:
            return self.task.forward(self.model, batch, noise), None
        with record_routing(self.model.body) as records:
            return self.task.forward(self.model, batch, noise), tf.add_n(records)

    def _sum_losses(self, micro_batch: Step) -> tuple[Losses, tf.Tensor | None]:
        # The loss over a vocabulary takes its gradient in the forward pass, so it needs its weight then.
        weights = {term: weight * self.loss_scale.scale for term, weight in micro_batch.loss_weights.items()}
        batch = Batch(micro_batch.examples).with_loss_weights(weights)
        hidden, routing = self._forward(batch, micro_batch)
        sums = self.task.losses(self.model, hidden, batch, DropoutRng(micro_batch.dropout_key))
        counts = [] if routing is None else tf.unstack(routing[0])
        return sums | {f"{EXPERT_LOAD}{expert}": count for expert, count in enumerate(counts)}, routing

    def _weigh_losses(self, sums: Losses, step: Step) -> tuple[tf.Tensor, Losses]:
        losses = {term: tf.reshape(sums[term] * weight, []) for term, weight in step.loss_weights.items()}
        trained = [loss for term, loss in losses.items() if not term.startswith(MEASURE)]
        return tf.add_n(trained) * self.loss_scale.scale, losses


class WholeStepObjective(Objective):
    """For a loss that needs a sum over the whole step before any micro-batch can take its gradient.

    With several micro-batches, a first pass makes that sum and keeps no activations. With one, the sum is
    all-reduced in the middle of the only pass.
    """

    def __init__(
        self, task: Task, model: Transformer, loss_scale: LossScale, collectives: Collectives
    ) -> None:
        super().__init__(task, model, loss_scale)
        self.collectives = collectives

    @property
    def first_pass_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def first_pass(self, micro_batch: Step) -> tf.Tensor:
        raise NotImplementedError

    def between_passes(self, total: tf.Tensor, step: Step) -> tuple[tf.Tensor, Losses]:
        """Returns the second pass's `Step.from_first_pass`, and any losses that are known already."""
        return total, {}


class BalancedObjective(WholeStepObjective):
    """Adds the load-balancing loss of a mixture of experts, which needs each expert's load in the step."""

    @property
    def experts(self) -> ExpertsSpec:
        assert self.model.spec.body.experts
        return self.model.spec.body.experts

    @property
    def first_pass_shape(self) -> tuple[int, ...]:
        return (self.experts.count,)

    def first_pass(self, micro_batch: Step) -> tf.Tensor:
        _, routing = self._forward(Batch(micro_batch.examples), micro_batch)
        return tf.unstack(routing)[0]

    def __call__(self, micro_batch: Step) -> tuple[tf.Tensor, Losses]:
        sums, routing = self._sum_losses(micro_batch)
        counts, probabilities = tf.unstack(routing)
        if tf.is_tensor(micro_batch.from_first_pass):
            counts = micro_batch.from_first_pass
        elif self.collectives.replicas > 1:
            counts = self.collectives.all_reduce(tf.stop_gradient(counts))
        balance = balance_loss(tf.stop_gradient(counts), probabilities, self.experts)
        objective, losses = self._weigh_losses(sums | {BALANCE_LOSS: balance}, micro_batch)
        # As in transformers, the training loss that is logged includes it.
        term = next(term for term in losses if not term.startswith(MEASURE))
        added = self.experts.balance_weight * balance
        return objective + added * self.loss_scale.scale, losses | {term: losses[term] + added}


class GradCacheObjective(WholeStepObjective):
    """GradCache, for a contrastive loss whose negatives span all micro-batches of all replicas.

    With several micro-batches, a first pass computes all embeddings and keeps no activations. The loss's
    gradient for those embeddings is cached. A second pass runs each micro-batch again, with the same dropout,
    and backpropagates its part of that gradient. Every replica computes the whole loss.
    """

    @property
    def contrastive(self) -> GradCache:
        return get_part(self.task, GradCache)

    @property
    def first_pass_shape(self) -> tuple[int, ...]:
        return self.contrastive.embeddings_shape(self.model.hidden_size)

    def first_pass(self, micro_batch: Step) -> tf.Tensor:
        batch = Batch(micro_batch.examples)
        hidden = self.task.forward(self.model, batch, DropoutRng(micro_batch.dropout_key))
        return self.contrastive.step_embeddings(hidden, batch)

    def _compute_losses(self, embeddings: tf.Tensor, step: Step) -> tuple[tf.Tensor, Losses]:
        return self._weigh_losses(self.contrastive.contrastive_losses(embeddings), step)

    def __call__(self, micro_batch: Step) -> tuple[tf.Tensor, Losses]:
        own = self.first_pass(micro_batch)
        if tf.is_tensor(micro_batch.from_first_pass):
            no_losses = {term: tf.zeros([]) for term in micro_batch.loss_weights}
            return tf.reduce_sum(own * micro_batch.from_first_pass), no_losses
        replicas = self.collectives.replicas
        if replicas == 1:
            return self._compute_losses(own, micro_batch)
        others = tf.stop_gradient(self.collectives.all_reduce(tf.stop_gradient(own)) - own)
        objective, losses = self._compute_losses(own + others, micro_batch)
        # Each replica has the whole loss, and the step will sum theirs.
        return objective, {term: loss / replicas for term, loss in losses.items()}

    def between_passes(self, total: tf.Tensor, step: Step) -> tuple[tf.Tensor, Losses]:
        """The gradient to cache, and the whole step's losses."""
        embeddings = total
        with tf.GradientTape() as tape:
            tape.watch(embeddings)
            objective, losses = self._compute_losses(embeddings, step)
        return tf.convert_to_tensor(tape.gradient(objective, embeddings)), losses
