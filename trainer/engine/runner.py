"""Gets steps to the devices. A call holds one step, or on a TPU several."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.engine.packed import Inputs, Packed, Transfer, pack
from trainer.engine.programs import Program, Run
from trainer.engine.step import Requests, Step, StepMetrics, terms_of
from trainer.engine.train_step import TrainStep
from trainer.planning.planner import Plan

NO_REQUESTS = Requests()


@dataclass(frozen=True)
class Call:
    """Steps that are ready to run."""

    steps: Sequence[Step]
    inputs: Inputs  # a replica's words are [steps, micro-batches, words]
    micro_batches: np.ndarray | None  # how many each step uses, unless all use all


@dataclass(frozen=True)
class Queued:
    """A call that the devices may still be working on."""

    terms: list[str]
    table: tf.Tensor

    def figures(self) -> list[StepMetrics]:
        """Each step's, as Python numbers. Waits for the devices."""
        return [StepMetrics.from_row(self.terms, row) for row in np.atleast_2d(self.table.numpy()).tolist()]


class StepRunner:
    def __init__(self, train_step: TrainStep, plan: Plan) -> None:
        self.train_step = train_step
        self.plan = plan
        self.runtime = runtime = train_step.runtime
        self.program = Program(
            "the step", self._run_steps, train_step.model, runtime, plan.xla, self._rehearsal
        )
        self.transfer = Transfer(runtime)
        self._sent_requests: dict[Requests, list[Any]] = {}

    def prepare(self, steps: Sequence[Step]) -> Call:
        """For the input thread."""
        plan = self.plan
        packed = [pack(step.fields(), 2, static=plan.traces_each_shape) for step in steps]
        words = np.stack([each.words for each in packed], 1)
        # Filled up to a fixed length, so that one graph serves a shorter call too.
        counts = np.zeros(plan.steps_per_call, np.int32)
        counts[: len(steps)] = [step.micro_batches for step in steps]
        on_tpu = self.runtime.kind == "TPU"
        room = words.shape[2] if on_tpu else int(counts.max())
        # A loop's condition would make the host wait for a GPU, so there each count has a graph of its own.
        is_unrolled = room == 1 or (self.runtime.kind == "GPU" and plan.steps_per_call == 1)
        shape = (
            1 if plan.steps_per_call == 1 else None,
            room if on_tpu or is_unrolled else None,
            words.shape[3] if plan.traces_each_shape else None,
        )
        inputs = self.transfer.send(replace(packed[0], words=words[:, :, :room]), shape)
        return Call(steps, inputs, None if is_unrolled else counts)

    def __call__(self, call: Call, requests: Requests = NO_REQUESTS) -> Queued:
        table = self.program(call.inputs, call.micro_batches, self.on_devices(requests))
        return Queued(list(call.steps[0].loss_weights), table)

    def on_devices(self, requests: Requests) -> list[Any]:
        """There are only four kinds, so each is copied to the devices once."""
        if requests not in self._sent_requests:
            flags = np.tile(np.array(requests, np.float32), (self.runtime.replicas, 1))
            self._sent_requests[requests] = self.transfer.copy(flags.view(np.uint32))
        return self._sent_requests[requests]

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Its sums are NaN, so the update is skipped. Only the count of skips and the loss scale move."""
        scalars = self.train_step.optimizer.scalars.values()
        before = [scalar.numpy() for scalar in scalars]
        with self.train_step.collectives.detached():
            yield
        for scalar, value in zip(scalars, before, strict=True):
            scalar.assign(value)

    def _run_steps(
        self, run: Run, steps: list[Packed], counts: tf.Tensor | None, requests: list[tf.Tensor]
    ) -> tf.Tensor:
        """A row of figures for each step."""
        devices: Sequence[str | None] = self.runtime.local_devices
        if self.runtime.kind == "TPU":
            # The host picks out each step, so that a core is given one step of a static shape.
            devices = [self.runtime.host_device] * len(steps)
            requests = tf.unstack(requests[0])

        def run_step(index: tf.Tensor | int) -> tf.Tensor:
            count = None if counts is None else counts[index]
            arguments = []
            for device, packed, flags in zip(devices, steps, requests, strict=True):
                with tf.device(device):
                    arguments.append((packed.row(index), count, tf.bitcast(flags, tf.float32)))
            return run(self.train_step, arguments)[0]

        if self.plan.steps_per_call == 1:
            return run_step(0)
        length = tf.shape(steps[0].words)[0]

        def run_next(index: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return index + 1, tf.tensor_scatter_nd_update(table, [[index]], [run_step(index)])

        start = (tf.constant(0), tf.zeros([length, StepMetrics.row_length(terms_of(steps[0]))]))
        return tf.while_loop(lambda index, _: index < length, run_next, start, parallel_iterations=1)[1]
