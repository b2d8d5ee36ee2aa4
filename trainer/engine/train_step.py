"""What each replica does in a step: accumulate in float32, all-reduce once, then update."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.engine.buckets import Buckets
from trainer.engine.objective import (
    Losses,
    Objective,
    SpanningObjective,
    is_one_micro_batch,
    summed_over_micro_batches,
)
from trainer.engine.replicas import ReplicaFunction, summed_over_replicas
from trainer.engine.step import Figures, Requests, Step
from trainer.models.transformer import Transformer
from trainer.optim.updater import Outcome, Updater, dense_gradients
from trainer.runtime.devices import Runtime
from trainer.runtime.exchange import exchange_for
from trainer.tasks.base import Task


class Sums(NamedTuple):
    """Some examples' part of the step's gradients, times the loss scale, and of each loss term."""

    gradients: list[tf.Tensor]  # in buckets
    losses: Losses

    def plus(self, losses: Losses) -> "Sums":
        return self._replace(losses=self.losses | {term: self.losses[term] + losses[term] for term in losses})


def accumulated(sums_of: Callable[[Step], Sums], step: Step, shapes: Sequence[Sequence[int]]) -> Sums:
    """The total over a replica's micro-batches. `shapes` are those of the gradients."""
    if is_one_micro_batch(step):
        return sums_of(step.micro_batch(0))
    nothing = Sums([tf.zeros(shape) for shape in shapes], {term: tf.zeros([]) for term in step.share_of})
    return summed_over_micro_batches(sums_of, step, nothing)


class TrainStep:
    def __init__(self, task: Task, model: Transformer, updater: Updater, runtime: Runtime, xla: bool) -> None:
        self.task = task
        self.model = model
        self.updater = updater
        self.runtime = runtime
        self.xla = xla
        self.weights = list(updater.weights.values())
        self.buckets = Buckets.for_all_reduce(self.weights, runtime)
        self.objective = Objective(task, model, updater.loss_scale)
        if task.spans_steps:
            exchange = exchange_for(runtime) if runtime.replicas > 1 else None
            compiled = xla and runtime.kind != "TPU"
            self.objective = SpanningObjective(task, model, updater.loss_scale, exchange, compiled)
        self.traced_part = ReplicaFunction(self.objective.table_part, runtime, xla)
        self.exchanging_sums = ReplicaFunction(self.sums_of, runtime, xla=False)
        self.traced_sums = ReplicaFunction(self.sums_of, runtime, xla)
        self.traced_update = ReplicaFunction(self.update, runtime, xla)

    def __call__(self, step: Step, requests: Requests) -> Figures:
        gradients, losses = self.accumulate(step)
        gradients, (losses, requests) = summed_over_replicas(self.runtime, gradients, (losses, requests))
        outcome = self.traced_update(gradients, step.learning_rate)
        return Figures(losses, requests, outcome)

    def accumulate(self, step: Step) -> Sums:
        sums_of = self.exchanging_sums if self.objective.exchanges_within(step) else self.traced_sums
        step, losses = self.objective.prepared(step, self.traced_part)
        return accumulated(sums_of, step, self.buckets.shapes).plus(losses)

    def sums_of(self, micro_batch: Step) -> Sums:
        with tf.GradientTape() as tape:
            objective, losses = self.objective(micro_batch)
        gradients = dense_gradients(tape.gradient(objective, self.weights), self.weights)
        return Sums(self.buckets.pack(gradients), losses)

    def update(self, gradients: list[tf.Tensor], learning_rate: tf.Tensor) -> Outcome:
        return self.updater.apply(self.buckets.unpack(gradients), learning_rate, compiled=self.xla)
