"""What each replica does in a step: gather, accumulate in float32, reduce once, then update.

The levels of sharding differ only in which flat parameters are gathered and reduce-scattered. The others
are all-reduced. TensorFlow's collectives cannot be compiled, so the compiled programs lie between them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from trainer.engine.expert_load import balances_experts
from trainer.engine.objective import BalancedObjective, GradCacheObjective, Objective, WholeStepObjective
from trainer.engine.packed import Packed
from trainer.engine.replicas import ReplicaFunction, compiled_pass
from trainer.engine.step import Requests, Step, StepMetrics, read_learning_rate, read_loss_terms
from trainer.models.transformer import Transformer
from trainer.optim.optimizer import Optimizer
from trainer.parallel import buckets
from trainer.parallel.data_parallel import DataParallel, flat_gradient
from trainer.parallel.flat_params import FlatParameter
from trainer.tasks.base import Losses, Task
from trainer.tasks.parts import GradCache

Total = TypeVar("Total")


class Gradients(NamedTuple):
    """Some examples' part of the step's gradients, times the loss scale."""

    sharded: list[tf.Tensor]  # a gradient for each sharded flat parameter
    replicated: list[tf.Tensor]  # the other gradients in buckets, with the losses and requests among them


class TrainStep:
    def __init__(
        self, task: Task, model: Transformer, gatherer: DataParallel, optimizer: Optimizer, xla: bool
    ) -> None:
        self.model = model
        self.gatherer = gatherer
        self.collectives = gatherer.collectives
        self.optimizer = optimizer
        self.runtime = runtime = gatherer.store.runtime
        self.xla = xla
        self.trained = [flat for flat in gatherer.store.flats if flat.trains]
        self.sharded = [flat for flat in self.trained if flat.is_sharded]
        self.replicated = [flat for flat in self.trained if not flat.is_sharded]
        self.objective = Objective(task, model, optimizer.loss_scale)
        if isinstance(task, GradCache):
            self.objective = GradCacheObjective(task, model, optimizer.loss_scale, self.collectives)
        elif balances_experts(model.spec):
            self.objective = BalancedObjective(task, model, optimizer.loss_scale, self.collectives)

        def compiled(function: Callable[..., Any], holds_collectives: bool = False) -> Callable[..., Any]:
            return compiled_pass(function, runtime, self.collectives, xla, holds_collectives)

        self._compiled_single_program = compiled(self.single_program)
        self._compiled_first_pass = compiled(self._first_pass, gatherer.by_block)
        self._compiled_between_passes = compiled(self._between_passes)
        self._compiled_grads = compiled(self._compute_grads, gatherer.by_block)
        self._compiled_whole_step_grads = compiled(self._compute_grads, holds_collectives=True)
        self._compiled_update = compiled(self._update)
        # One function holds every collective. TensorFlow matches those in a loop by the loop's name,
        # so replicas that each traced their own loop would wait for each other for ever.
        self._traced_step = ReplicaFunction(self.run, runtime, False, self.collectives)

    def __call__(self, step: Packed, micro_batches: tf.Tensor | None, requests: tf.Tensor) -> tf.Tensor:
        """Returns a row of metrics. It uses all the micro-batches, unless their count is given."""
        if self.xla and self.runtime.replicas == 1 and _is_one_micro_batch(step):
            return self._compiled_single_program(step)
        return self._traced_step(step, micro_batches, requests)

    def single_program(self, step: Packed) -> tf.Tensor:
        """The whole step as one XLA program, for one replica and one micro-batch."""
        no_requests = tf.zeros([len(Requests._fields)])  # there is no other worker to tell
        grads = self._compute_grads([], step.row(0), (), no_requests)
        return self._update(grads, None, {}, read_learning_rate(step), read_loss_terms(step))

    def run(self, step: Packed, micro_batches: tf.Tensor | None, requests: tf.Tensor) -> tf.Tensor:
        gatherer = self.gatherer
        by_block = gatherer.by_block
        terms = read_loss_terms(step)
        # Under FSDP, no whole weight or gradient outlives a micro-batch.
        step_params = [] if by_block else gatherer.all_gather(gatherer.gathered)

        def gather_params(micro_batch: Packed) -> list[tf.Tensor]:
            if by_block:
                return gatherer.all_gather(gatherer.gathered, after=micro_batch.buffer)
            return step_params

        from_first_pass: Any = ()
        known_losses: Losses = {}
        compute_grads: Callable[..., Gradients] = self._compiled_grads
        if isinstance(self.objective, WholeStepObjective) and not _is_one_micro_batch(step):
            total = self._accumulate(
                lambda micro_batch: self._compiled_first_pass(gather_params(micro_batch), micro_batch),
                step,
                micro_batches,
                tf.TensorSpec(self.objective.first_pass_shape),
            )
            from_first_pass, known_losses = self._compiled_between_passes(
                self.collectives.all_reduce(total), step.row(0)
            )
        elif isinstance(self.objective, WholeStepObjective):
            compute_grads = self._compiled_whole_step_grads  # It all-reduces in mid-pass.

        def micro_batch_grads(micro_batch: Packed) -> Gradients:
            grads = compute_grads(gather_params(micro_batch), micro_batch, from_first_pass, requests)
            return self._reduce_scatter(grads) if by_block else grads

        specs = Gradients(
            [tf.TensorSpec(flat.shard_shape if by_block else flat.shape) for flat in self.sharded],
            [tf.TensorSpec(shape) for shape in self._make_buckets(terms).shapes],
        )
        grads = self._accumulate(micro_batch_grads, step, micro_batches, specs)
        if not by_block:
            grads = self._reduce_scatter(grads)
        grads = grads._replace(replicated=[self.collectives.all_reduce(each) for each in grads.replicated])
        squares = self.collectives.all_reduce(_sum_of_squares(grads.sharded)[None]) if self.sharded else None
        return self._compiled_update(grads, squares, known_losses, read_learning_rate(step), terms)

    def _accumulate(
        self, compute: Callable[[Packed], Total], step: Packed, count: tf.Tensor | None, specs: Any
    ) -> Total:
        """The total over a replica's micro-batches. With no `count`, the loop over them is unrolled."""
        if _is_one_micro_batch(step):
            return compute(step.row(0))
        if count is not None:
            return _sum_in_a_loop(compute, step, count, specs)
        traced = ReplicaFunction(compute, self.runtime, False, self.collectives, inlined=False)
        total = traced(step.row(0))
        for index in range(1, step.buffer.shape[0]):
            with tf.control_dependencies(tf.nest.flatten(total)):  # or else all would need memory at once
                total = tf.nest.map_structure(tf.add, total, traced(step.row(index)))
        return total

    def compute_gradients(
        self, micro_batch: Step, full_params: Sequence[tf.Tensor] = ()
    ) -> tuple[dict[FlatParameter, tf.Tensor], Losses]:
        """A gradient is whole, except that under FSDP a block's is this replica's shard of the sum."""
        with self.gatherer.unsharded(full_params) as sources, tf.GradientTape() as tape:
            tape.watch(list(sources.values()))
            objective, losses = self.objective(micro_batch)
        found = tape.gradient(objective, list(sources.values()))
        gradients = {}
        for (flat, pieces), of_pieces in zip(sources.items(), found, strict=True):
            gradients[flat] = of_pieces[0] if flat.block else flat_gradient(flat, of_pieces, pieces)
        return gradients, losses

    def _make_buckets(self, terms: Sequence[str]) -> buckets.Buckets:
        """One replica has nothing to reduce, and a TPU's compiler joins its collectives itself."""
        joins = self.runtime.replicas > 1 and self.runtime.kind != "TPU"
        shapes = [*(flat.shape for flat in self.replicated), (len(terms) + len(Requests._fields),)]
        return buckets.Buckets(shapes, buckets.BUCKET_VALUES if joins else 1)

    def _first_pass(self, full_params: list[tf.Tensor], micro_batch: Packed) -> tf.Tensor:
        assert isinstance(self.objective, WholeStepObjective)
        with self.gatherer.unsharded(full_params):
            return self.objective.first_pass(_unpack(micro_batch))

    def _between_passes(self, total: tf.Tensor, micro_batch: Packed) -> tuple[tf.Tensor, Losses]:
        assert isinstance(self.objective, WholeStepObjective)
        return self.objective.between_passes(total, _unpack(micro_batch))

    def _compute_grads(
        self, full_params: list[tf.Tensor], micro_batch: Packed, from_first_pass: Any, requests: tf.Tensor
    ) -> Gradients:
        gradients, losses = self.compute_gradients(
            _unpack(micro_batch)._replace(from_first_pass=from_first_pass), full_params
        )
        terms = read_loss_terms(micro_batch)
        scalars = tf.concat([tf.stack([losses[term] for term in terms]), requests], 0)
        replicated = self._make_buckets(terms).pack([*(gradients[flat] for flat in self.replicated), scalars])
        return Gradients([gradients[flat] for flat in self.sharded], replicated)

    def _reduce_scatter(self, grads: Gradients) -> Gradients:
        shards = [
            gradient if flat.block else self.collectives.reduce_scatter(gradient)
            for flat, gradient in zip(self.sharded, grads.sharded, strict=True)
        ]
        return grads._replace(sharded=shards)

    def _update(
        self,
        grads: Gradients,
        sharded_squares: tf.Tensor | None,
        known_losses: Losses,
        learning_rate: tf.Tensor,
        terms: list[str],
    ) -> tf.Tensor:
        *replicated, scalars = self._make_buckets(terms).unpack(grads.replicated)
        gradients = dict(zip([*self.sharded, *self.replicated], [*grads.sharded, *replicated], strict=True))
        squares = None if sharded_squares is None else sharded_squares[0] + _sum_of_squares(replicated)
        stats = self.optimizer.apply(
            [gradients[flat] for flat in self.trained], learning_rate, self.xla, squares
        )
        values = tf.unstack(scalars)
        losses = {term: loss + known_losses.get(term, 0.0) for term, loss in zip(terms, values, strict=False)}
        return StepMetrics(losses, Requests(*values[len(terms) :]), stats).as_row()


def _unpack(micro_batch: Packed) -> Step:
    return Step.from_fields(micro_batch.unpack())


def _is_one_micro_batch(step: Packed) -> bool:
    return step.buffer.shape[0] == 1


def _sum_in_a_loop(compute: Callable[[Packed], Total], step: Packed, count: tf.Tensor, specs: Any) -> Total:
    def add_next(index: tf.Tensor, total: Total) -> tuple[tf.Tensor, Total]:
        return index + 1, tf.nest.map_structure(tf.add, total, compute(step.row(index)))

    with tf.control_dependencies([count]):  # or else the zeros would be kept as constants of the graph
        zeros = tf.nest.map_structure(lambda spec: tf.fill(spec.shape, 0.0), specs)
    start = (tf.constant(0), zeros)
    return tf.while_loop(lambda index, _: index < count, add_next, start, parallel_iterations=1)[1]


def _sum_of_squares(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    return 2 * tf.add_n([tf.zeros([]), *map(tf.nn.l2_loss, gradients)])
