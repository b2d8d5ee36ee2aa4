"""Gets steps to the devices. A call holds one step, or on a TPU several."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.engine.packed import Inputs, Packed, Transfer, pack
from trainer.engine.programs import Program, Run
from trainer.engine.step import Requests, Step, StepMetrics, read_loss_terms
from trainer.engine.train_step import TrainStep
from trainer.planning.planner import Plan

NO_REQUESTS = Requests()


@dataclass(frozen=True)
class Call:
    """Steps that are ready to run."""

    steps: Sequence[Step]
    inputs: Inputs  # a replica's buffer is [steps, micro-batches, values]
    micro_batches: np.ndarray | None  # how many each step uses, or None if the loop is unrolled


@dataclass(frozen=True)
class Queued:
    """A call that the devices may still be working on."""

    terms: list[str]
    rows: tf.Tensor

    def read_metrics(self) -> list[StepMetrics]:
        """Waits for the devices, and returns each step's metrics as Python numbers."""
        return [StepMetrics.from_row(self.terms, row) for row in np.atleast_2d(self.rows.numpy()).tolist()]


class StepRunner:
    def __init__(self, train_step: TrainStep, plan: Plan) -> None:
        self.train_step = train_step
        self.plan = plan
        self.runtime = runtime = train_step.runtime
        self.program = Program(
            "the step", self._run_steps, train_step.model, runtime, plan.xla, self._dry_run
        )
        self.transfer = Transfer(runtime)
        self._sent_requests: dict[Requests, list[Any]] = {}

    def prepare(self, steps: Sequence[Step]) -> Call:
        """Packs the steps and copies them to the devices. The input thread calls it."""
        plan = self.plan
        packed = [pack(step.fields(), 2, static=plan.traces_each_shape) for step in steps]
        buffer = np.stack([each.buffer for each in packed], 1)
        # The counts are padded to a fixed length, so that one graph serves a shorter call too.
        counts = np.zeros(plan.steps_per_call, np.int32)
        counts[: len(steps)] = [step.micro_batches for step in steps]
        on_tpu = self.runtime.kind == "TPU"
        capacity = buffer.shape[2] if on_tpu else int(counts.max())
        # A loop's condition would make the host wait for a GPU, so there each count has a graph of its own.
        is_unrolled = capacity == 1 or (self.runtime.kind == "GPU" and plan.steps_per_call == 1)
        shape = (
            1 if plan.steps_per_call == 1 else None,
            capacity if on_tpu or is_unrolled else None,
            buffer.shape[3] if plan.traces_each_shape else None,
        )
        inputs = self.transfer.send(replace(packed[0], buffer=buffer[:, :, :capacity]), shape)
        return Call(steps, inputs, None if is_unrolled else counts)

    def __call__(self, call: Call, requests: Requests = NO_REQUESTS) -> Queued:
        rows = self.program(call.inputs, call.micro_batches, self.on_devices(requests))
        return Queued(list(call.steps[0].loss_weights), rows)

    def on_devices(self, requests: Requests) -> list[Any]:
        """There are only four kinds, so each is copied to the devices once."""
        if requests not in self._sent_requests:
            flags = np.tile(np.array(requests, np.float32), (self.runtime.replicas, 1))
            self._sent_requests[requests] = self.transfer.copy(flags.view(np.uint32))
        return self._sent_requests[requests]

    @contextlib.contextmanager
    def _dry_run(self) -> Iterator[None]:
        """Detached collectives give NaN, which skips the update. This restores the scalars that move."""
        scalars = self.train_step.optimizer.scalars.values()
        before = [scalar.numpy() for scalar in scalars]
        with self.train_step.collectives.detached():
            yield
        for scalar, value in zip(scalars, before, strict=True):
            scalar.assign(value)

    def _run_steps(
        self, run: Run, steps: list[Packed], counts: tf.Tensor | None, requests: list[tf.Tensor]
    ) -> tf.Tensor:
        """Returns a row of metrics for each step."""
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
        length = tf.shape(steps[0].buffer)[0]

        def run_next(index: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return index + 1, tf.tensor_scatter_nd_update(rows, [[index]], [run_step(index)])

        start = (tf.constant(0), tf.zeros([length, StepMetrics.row_length(read_loss_terms(steps[0]))]))
        return tf.while_loop(lambda index, _: index < length, run_next, start, parallel_iterations=1)[1]
