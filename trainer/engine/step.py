"""The training step: accumulate in float32, all-reduce once, then update."""

import functools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from trainer.data.examples import stream_of
from trainer.engine.planning import Plan
from trainer.engine.programs import Program, compiled, dealt
from trainer.layers.noise import Noise
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.optim.updater import Updater
from trainer.runtime.devices import Runtime
from trainer.tasks.base import Task

BUCKET_BYTES = 32 * 2**20  # of gradients in one collective, which bounds the copy that it makes
FLAGS = ("stop", "save")
_SHARES = "step/shares/"


def micro_batch(arrays: Batch, index: tf.Tensor | int) -> dict[str, tf.Tensor]:
    return {name: array if stream_of(name) == "step" else array[index] for name, array in arrays.items()}


def _dense(gradient: tf.Tensor | tf.IndexedSlices | None, weight: tf.Variable) -> tf.Tensor:
    if gradient is None:
        return tf.zeros(weight.shape)
    if isinstance(gradient, tf.IndexedSlices):
        gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, weight.shape[0])
    gradient.set_shape(weight.shape)
    return gradient


class TrainStep(Program):
    """Called with the arrays of `feeds.stacked`; returns each step's figures, still on the device."""

    def __init__(
        self, task: Task, model: Transformer, updater: Updater, runtime: Runtime, plan: Plan
    ) -> None:
        # cuDNN's calls spell out their shapes, so with them each shape is traced.
        super().__init__(self._steps, runtime, leading=3, static=plan.shapes == "one" or plan.fused_attention)
        self.task, self.model, self.updater, self.plan = task, model, updater, plan
        self.gradients = compiled(self.gradients_of, runtime, plan.xla)
        self.update = compiled(functools.partial(updater.apply, compiled=plan.xla), runtime, plan.xla)

    def gradients_of(self, batch: Batch) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """One micro-batch's part of the step's scaled gradients, and of each loss term."""
        shares = {
            name.removeprefix(_SHARES): share for name, share in batch.items() if name.startswith(_SHARES)
        }
        factors = {term: share * self.updater.loss_scale.scale for term, share in shares.items()}
        batch = {**batch, **{f"factors/{term}": factor for term, factor in factors.items()}}
        noise, weights = Noise(batch["step/key"]), list(self.updater.weights.values())
        with tf.GradientTape() as tape:
            sums = self.task.losses(self.model, self.task.forward(self.model, batch, noise), batch, noise)
            objective = tf.add_n([sums[term] * factor for term, factor in factors.items()])
        gradients = [
            _dense(gradient, weight)
            for weight, gradient in zip(weights, tape.gradient(objective, weights), strict=True)
        ]
        return gradients, {
            f"losses/{term}": tf.reshape(sums[term] * share, []) for term, share in shares.items()
        }

    def accumulated(self, arrays: Batch) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        def add_next(index: tf.Tensor, total: object) -> tuple[tf.Tensor, object]:
            return index + 1, tf.nest.map_structure(tf.add, total, self.gradients(micro_batch(arrays, index)))

        slots = arrays["tokens/ids"].shape[0]
        if slots == 1:
            return self.gradients(micro_batch(arrays, 0))
        if slots is None:
            # Starting from the first micro-batch spares the usual, unaccumulated step a pass over zeros.
            start = (tf.constant(1), self.gradients(micro_batch(arrays, 0)))
        else:
            losses = {
                f"losses/{name.removeprefix(_SHARES)}": tf.zeros([])
                for name in arrays
                if name.startswith(_SHARES)
            }
            start = (
                tf.constant(0),
                ([tf.zeros(weight.shape) for weight in self.updater.weights.values()], losses),
            )
        count = arrays["step/micro_batches"]
        return tf.while_loop(lambda index, _: index < count, add_next, start, parallel_iterations=1)[1]

    def _replica_step(self, arrays: Batch) -> dict[str, tf.Tensor]:
        # Plain Python: the all-reduce cannot sit inside a function compiled for one replica.
        flags = {flag: arrays[f"step/{flag}"] for flag in FLAGS}
        inputs = {name: array for name, array in arrays.items() if name.removeprefix("step/") not in FLAGS}
        gradients, figures = self.accumulated(inputs)
        figures = figures | flags
        if self.runtime.replicas > 1:
            options = self.runtime.communication.merge(
                tf.distribute.experimental.CommunicationOptions(bytes_per_pack=BUCKET_BYTES)
            )
            summed = [*gradients, tf.stack(list(figures.values()))]
            *gradients, totals = tf.distribute.get_replica_context().all_reduce("SUM", summed, options)
            figures = dict(zip(figures, tf.unstack(totals, len(figures)), strict=True))
        return figures | self.update(gradients, arrays["step/learning_rate"])

    def _step(self, arrays: Batch, index: tf.Tensor | int) -> dict[str, tf.Tensor]:
        strategy = self.runtime.strategy
        figures = strategy.run(
            self._replica_step, [dealt(self.runtime, {n: a[index] for n, a in arrays.items()})]
        )
        return {name: strategy.experimental_local_results(value)[0] for name, value in figures.items()}

    def _steps(self, arrays: Batch) -> dict[str, tf.Tensor]:
        if self.plan.steps_per_call == 1:
            return {name: value[None] for name, value in self._step(arrays, 0).items()}
        terms = [f"losses/{name.removeprefix(_SHARES)}" for name in arrays if name.startswith(_SHARES)]
        count, names = tf.shape(arrays["step/key"])[0], [*terms, *FLAGS, *Updater.FIGURES]

        def run_next(index: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            figures = self._step(arrays, index)
            return index + 1, tf.tensor_scatter_nd_update(
                table, [[index]], [tf.stack([figures[n] for n in names])]
            )

        start = (tf.constant(0), tf.zeros([count, len(names)]))
        table = tf.while_loop(lambda index, _: index < count, run_next, start, parallel_iterations=1)[1]
        return dict(zip(names, tf.unstack(table, len(names), axis=1), strict=True))

    def specs(self, arrays: Mapping[str, np.ndarray]) -> dict[str, tf.TensorSpec]:
        """A call's number of steps may vary, even where every other dimension is static."""
        return {
            name: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)
            for name, spec in super().specs(arrays).items()
        }


def with_flags(arrays: dict[str, np.ndarray], **flags: bool) -> dict[str, np.ndarray]:
    """Adds this worker's wishes, which the all-reduce makes known to all."""
    steps = len(arrays["step/key"])
    return arrays | {f"step/{flag}": np.full(steps, flags.get(flag, False), np.float32) for flag in FLAGS}
