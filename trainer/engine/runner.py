"""Gets steps to the devices. A call holds one step, or on a TPU several."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from trainer.engine.programs import Program, field_spec
from trainer.engine.replicas import dealt
from trainer.engine.sharded_step import ShardedStep
from trainer.engine.single_program import SentStep, SingleProgram
from trainer.engine.step import Figures, Requests, Step, stacked
from trainer.engine.train_step import TrainStep
from trainer.planning.planner import Plan

NO_REQUESTS = Requests()


@dataclass(frozen=True)
class Call:
    """Steps that are ready to run."""

    steps: Step  # stacked
    sent: list[SentStep]  # the same on the device, if each is a single program


@dataclass(frozen=True)
class Queued:
    """A call that the devices may still be working on."""

    terms: list[str]
    tables: list[tf.Tensor]

    def figures(self) -> list[Figures]:
        """Each step's, as Python numbers. Waits for the devices."""
        return [Figures.from_row(self.terms, row) for table in self.tables for row in table.numpy().tolist()]


class StepRunner:
    def __init__(self, train_step: TrainStep | ShardedStep, plan: Plan) -> None:
        self.train_step = train_step
        self.plan = plan
        self.runtime = runtime = train_step.runtime
        self.program = Program(self._run_steps, self._specs_of, train_step.model, runtime)
        self.single_program = None
        if isinstance(train_step, TrainStep) and plan.xla and runtime.replicas == 1 and runtime.kind != "TPU":
            self.single_program = SingleProgram(train_step, runtime.strategy.extended.worker_devices[0])

    def prepare(self, steps: Sequence[Step]) -> Call:
        """For the input thread."""
        sent = []
        if self.single_program and all(step.micro_batches == 1 for step in steps):
            sent = [self.single_program.send(step) for step in steps]
        return Call(stacked(steps), sent)

    def __call__(self, call: Call, requests: Requests = NO_REQUESTS) -> Queued:
        terms = list(call.steps.share_of)
        if self.single_program and call.sent:
            return Queued(terms, [self.single_program(step) for step in call.sent])
        return Queued(terms, [self.program(call.steps, tf.nest.map_structure(np.float32, requests))])

    def _specs_of(self, steps: Step, requests: Requests) -> tuple[Step, Requests]:
        """A call's number of steps may vary, even where every other dimension is static."""
        static = self.plan.traces_each_shape
        _, replicas, micro_batches = steps.examples["tokens/ids"].shape[:3]
        # The usual step, of one micro-batch, gets a graph with no loop.
        leading = [None, replicas, micro_batches if static or micro_batches == 1 else None]
        examples = {name: field_spec(name, array, leading, static) for name, array in steps.examples.items()}
        one_a_step = tf.nest.map_structure(
            lambda values: tf.TensorSpec([None], values.dtype), steps._replace(examples={})
        )
        return one_a_step._replace(examples=examples), Requests(tf.TensorSpec([]), tf.TensorSpec([]))

    def _run_steps(self, steps: Step, requests: Requests) -> tf.Tensor:
        """A table with a row of figures for each step."""
        if self.plan.steps_per_call == 1:
            return self._run_step(steps, 0, requests)[None]
        count = tf.shape(steps.dropout_key)[0]

        def run_next(index: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            row = self._run_step(steps, index, requests)
            return index + 1, tf.tensor_scatter_nd_update(table, [[index]], [row])

        start = (tf.constant(0), tf.zeros([count, Figures.row_length(list(steps.share_of))]))
        _, table = tf.while_loop(lambda index, _: index < count, run_next, start, parallel_iterations=1)
        return table

    def _run_step(self, steps: Step, index: tf.Tensor | int, requests: Requests) -> tf.Tensor:
        step = tf.nest.map_structure(lambda values: values[index], steps)

        def on_replica(part: Step, requests: Requests) -> tf.Tensor:
            return self.train_step(part, requests).as_row()

        strategy = self.runtime.strategy
        rows = strategy.run(on_replica, [dealt(self.runtime, step.of_replica), requests])
        return strategy.experimental_local_results(rows)[0]
