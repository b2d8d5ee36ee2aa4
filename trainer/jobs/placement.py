"""A job's model on its devices, in the planned layout, or in a smaller one after running out of memory."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import tensorflow as tf

from trainer.data.batching.layout import Widths
from trainer.data.dataset import Dataset
from trainer.data.split import Split
from trainer.engine.inference import Inference
from trainer.errors import UserError
from trainer.hub.weights import StartingWeights
from trainer.jobs.job import Job
from trainer.models.transformer import Transformer
from trainer.parallel.data_parallel import DataParallel
from trainer.parallel.fsdp import FullyShardedDataParallel
from trainer.parallel.store import ParameterStore
from trainer.planning.kernels.choice import KernelChoice, choose_kernels
from trainer.planning.planner import Planner, Target, row_widths
from trainer.runtime import out_of_memory, restart
from trainer.runtime.devices import Runtime
from trainer.tasks.base import Task
from trainer.tasks.language import GeneratingTask

logger = logging.getLogger("trainer")
Result = TypeVar("Result")

_TOLERATED_LOSS = 0.01  # of a card's memory


def load_whole(job: Job, runtime: Runtime) -> tuple[Transformer, StartingWeights]:
    """Loads the model unsharded and with one variable for each weight, as a SavedModel needs."""
    model = job.build(runtime.precision)
    weights = job.starting_weights(model)
    store = ParameterStore(model, runtime, "none", keep_shapes=True)
    store.allocate()
    model.use_gatherer(DataParallel(store))
    weights.load()
    return model, weights


def plan_model(
    job: Job, task: Task, split: Split, widths: Widths, target: Target
) -> tuple[Planner, KernelChoice]:
    """Builds the abstract model, whose weights have no storage yet, and chooses its kernels."""
    model = job.build(target.precision)
    choice = choose_kernels(task.config, model.spec, target.kernel_support)
    return Planner(task, model, split, widths, target, choice.kernels), choice


class PlacedModel:
    """A planned model with its weights loaded. `task` runs it, where that is not the job's own task.

    `reserved_bytes` is the memory that other models take on each device.
    """

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        split: Split,
        widths: Widths,
        task: Task | None = None,
        reserved_bytes: int = 0,
    ) -> None:
        self.job = job
        self.task = task or job.task
        self.config = self.task.config
        self.runtime = runtime
        target = Target.of(runtime, self.config)
        target = replace(target, memory_bytes=target.memory_bytes - reserved_bytes)
        self.shrinks = 0  # how often memory has run out
        with runtime.strategy.scope():  # A user's Keras layers make their variables at once.
            self.planner, self.kernel_choice = plan_model(job, self.task, split, widths, target)
        self.model = self.planner.model
        self.model.operations = self.kernel_choice.operations()
        self._name = f"the layout of {job.source.name} for {split.name}"
        after_restart = restart.notes().get(self._name)
        self.plan = self.planner.plan_exactly(*after_restart) if after_restart else self.planner.plan()
        self.weights = job.starting_weights(self.model)
        self.inference: Inference | None = None
        self._bytes_before = out_of_memory.bytes_in_use(runtime)
        self._place()

    def inference_on(self, dataset: Dataset, kind: type[Inference] = Inference) -> Inference:
        """Prepares to run over this dataset, and keeps what was traced for an earlier one."""
        if self.planner.split.name == "predict":
            self._plan_for(row_widths(self.task, dataset))
        if self.inference:
            self.inference.set_dataset(dataset, self.plan)
        else:
            self.inference = kind(self.task, self.model, dataset, self.runtime, self.plan)
        return self.inference

    def _plan_for(self, widths: Widths) -> None:
        """A loaded model may get longer prompts, or other generation settings, than it was planned for."""
        earlier = self.planner
        task = self.task
        generation = task.generation_for(earlier.split) if isinstance(task, GeneratingTask) else None
        if widths["tokens"] <= earlier.widths["tokens"] and generation == earlier.generation:
            return
        widths = widths | {"tokens": max(widths["tokens"], earlier.widths["tokens"])}
        planner = Planner(self.task, self.model, earlier.split, widths, earlier.target, earlier.kernels)
        planner.levels = (self.plan.sharding,)  # the weights are in place already
        rows = planner.plan().micro_batch_size
        rows = min(rows, self.plan.micro_batch_size) if self.shrinks else rows
        self.plan = planner.plan_exactly(self.plan.sharding, rows, False)
        self.planner = planner

    def retry_on_oom(self, work: Callable[[bool], Result]) -> Result:
        """Calls `work(is_retry)`, and again in a smaller layout for as long as memory runs out.

        A retry finds the starting weights in the model. Every worker must call it.
        """
        is_retry = False
        while True:
            try:
                return work(is_retry)
            except tf.errors.OpError as error:
                if not out_of_memory.is_out_of_memory(error, self.runtime):
                    raise
                # Nothing tells the other workers in time, and their collectives cannot be started again.
                is_shared = isinstance(error, out_of_memory.OutOfMemoryOnAllWorkers)
            rows = self._rows_in_use()
            self._free()
            if self.runtime.workers > 1 and not is_shared:
                raise UserError(
                    f"A device ran out of memory with up to {self.plan.micro_batch_size} rows at once. "
                    "Lower Training.micro_batch_size on all workers, and run the same command again."
                )
            self._shrink(rows)
            self._restart_if_memory_is_lost()
            self._place()
            is_retry = True

    def _place(self) -> None:
        while True:
            self.store = ParameterStore(
                self.model, self.runtime, self.plan.sharding, self.planner.keeps_shapes
            )
            try:
                with out_of_memory.shared_with_workers(self.runtime):
                    self._allocate()
                return
            except out_of_memory.OutOfMemoryOnAllWorkers:
                pass  # It is handled below, once the traceback has let go of the half-made variables.
            self._free()
            self._shrink(rows_in_use=0)

    def _allocate(self) -> None:
        plan = self.plan
        self.gatherer = DataParallel(self.store)
        if plan.sharding == "full":
            compiles_blocks = plan.xla and self.runtime.kind != "TPU"  # A TPU compiles the whole step.
            self.gatherer = FullyShardedDataParallel(self.store, compiles_blocks)
        self.model.use_gatherer(self.gatherer)
        self.model.recompute = plan.recompute
        self.store.allocate()
        self.weights.load()

    def _free(self) -> None:
        self.inference = None
        gc.collect()  # Traced programs are held by reference cycles.
        self.store.free()

    def _rows_in_use(self) -> int:
        return self.inference.loader.most_rows() if self.inference else self.plan.micro_batch_size

    def _shrink(self, rows_in_use: int) -> None:
        self.plan = plan = self.planner.plan_smaller(self.plan, rows_in_use)
        self.shrinks += 1
        logger.warning(
            "The device ran out of memory. Going on with at most %d rows at once%s%s.",
            plan.micro_batch_size,
            ", recomputation" if plan.recompute else "",
            f', sharding "{plan.sharding}"' if plan.sharding != "none" else "",
        )

    def _restart_if_memory_is_lost(self) -> None:
        """XLA never frees the results of a program that could not get the rest of its memory.

        They may be as large as the gradients, and only a new process gets that memory back.
        """
        lost = (out_of_memory.bytes_in_use(self.runtime) - self._bytes_before).max(initial=0)
        matters = lost > _TOLERATED_LOSS * (self.runtime.memory_bytes or 0)
        if matters and self.runtime.workers == 1 and restart.is_allowed():
            layout = [self.plan.sharding, self.plan.micro_batch_size, self.plan.recompute]
            raise restart.RestartNeeded(
                "Starting again, to get the cards' memory back.", {self._name: layout}
            )
