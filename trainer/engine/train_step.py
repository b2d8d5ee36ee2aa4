"""What each replica does in a step: accumulate in float32, all-reduce once, then update."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.engine.buckets import Buckets
from trainer.engine.replicas import ReplicaFunction, summed_over_replicas
from trainer.engine.step import Figures, Requests, Step
from trainer.layers.noise import Noise
from trainer.models.transformer import Transformer
from trainer.optim.loss_scale import LossScale
from trainer.optim.updater import Outcome, Updater, dense_gradients
from trainer.runtime.devices import Runtime
from trainer.tasks.base import Task


class Sums(NamedTuple):
    """Some examples' part of the step's gradients, times the loss scale, and of each loss term."""

    gradients: list[tf.Tensor]  # in buckets
    losses: dict[str, tf.Tensor]


def objective_of(
    task: Task, model: Transformer, micro_batch: Step, loss_scale: LossScale
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """What to take the gradient of, and the micro-batch's part of each loss term."""
    noise = Noise(micro_batch.dropout_key)
    share_of = micro_batch.share_of
    factor_of = {term: share * loss_scale.scale for term, share in share_of.items()}
    # The loss over a vocabulary takes its gradient in the forward pass, so it needs its factor then.
    batch = micro_batch.examples | {f"factors/{term}": factor for term, factor in factor_of.items()}
    hidden = task.forward(model, batch, noise)
    losses = task.losses(model, hidden, batch, noise)
    objective = tf.add_n([losses[term] * factor_of[term] for term in share_of])
    return objective, {term: tf.reshape(losses[term] * share_of[term], []) for term in share_of}


def accumulated(sums_of: Callable[[Step], Sums], step: Step, shapes: Sequence[Sequence[int]]) -> Sums:
    """The total over a replica's micro-batches. `shapes` are those of the gradients."""
    if step.examples["tokens/ids"].shape[0] == 1:
        return sums_of(step.micro_batch(0))

    def remain(index: tf.Tensor, total: Sums) -> tf.Tensor:
        return index < step.micro_batches

    def add_next(index: tf.Tensor, total: Sums) -> tuple[tf.Tensor, Sums]:
        return index + 1, tf.nest.map_structure(tf.add, total, sums_of(step.micro_batch(index)))

    nothing = Sums([tf.zeros(shape) for shape in shapes], {term: tf.zeros([]) for term in step.share_of})
    _, total = tf.while_loop(remain, add_next, (tf.constant(0), nothing), parallel_iterations=1)
    return total


class TrainStep:
    def __init__(self, task: Task, model: Transformer, updater: Updater, runtime: Runtime, xla: bool) -> None:
        self.task = task
        self.model = model
        self.updater = updater
        self.runtime = runtime
        self.xla = xla
        self.weights = list(updater.weights.values())
        self.buckets = Buckets.for_all_reduce(self.weights, runtime)
        self.traced_sums = ReplicaFunction(self.sums_of, runtime, xla)
        self.traced_update = ReplicaFunction(self.update, runtime, xla)

    def __call__(self, step: Step, requests: Requests) -> Figures:
        gradients, losses = self.accumulate(step)
        gradients, (losses, requests) = summed_over_replicas(self.runtime, gradients, (losses, requests))
        outcome = self.traced_update(gradients, step.learning_rate)
        return Figures(losses, requests, outcome)

    def accumulate(self, step: Step) -> Sums:
        return accumulated(self.traced_sums, step, self.buckets.shapes)

    def sums_of(self, micro_batch: Step) -> Sums:
        with tf.GradientTape() as tape:
            objective, losses = objective_of(self.task, self.model, micro_batch, self.updater.loss_scale)
        gradients = dense_gradients(tape.gradient(objective, self.weights), self.weights)
        return Sums(self.buckets.pack(gradients), losses)

    def update(self, gradients: list[tf.Tensor], learning_rate: tf.Tensor) -> Outcome:
        return self.updater.apply(self.buckets.unpack(gradients), learning_rate, compiled=self.xla)
