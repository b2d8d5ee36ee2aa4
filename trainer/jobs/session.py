"""A model on its devices with its optimizer, ready to take steps."""

import contextlib
import gc
import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.checkpoints.train_state import TrainState
from trainer.data.batching.prefetch import prefetch
from trainer.data.dataset import Dataset
from trainer.data.split import Split
from trainer.engine.data_loader import DataLoader, HostBatch
from trainer.engine.inference import Inference
from trainer.engine.rollouts import RolloutSource
from trainer.engine.runner import Call, StepRunner
from trainer.engine.step import Step
from trainer.engine.train_step import TrainStep
from trainer.jobs.frozen_scores import with_frozen_scores
from trainer.jobs.job import Job
from trainer.jobs.placement import PlacedModel
from trainer.jobs.reward_models import connect_rewards
from trainer.optim.optimizer import Optimizer
from trainer.optim.schedules import learning_rate
from trainer.planning.planner import Plan, Planner, row_widths
from trainer.runtime.devices import Runtime
from trainer.runtime.host_collectives import without_broadcast
from trainer.runtime.out_of_memory import DonatedVariables
from trainer.tasks.base import Task
from trainer.tasks.rollouts import ROLLOUT_SPLIT, Rollouts


class Prepared(NamedTuple):
    batches: list[HostBatch]
    call: Call
    waited: float  # the seconds for which the input thread kept the loop waiting


class Session(PlacedModel):
    """Without `samples`, a task that learns from the model's own samples trains on its placeholders."""

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        train: Dataset,
        evaluation: Dataset | None = None,
        samples: bool = True,
    ) -> None:
        self._samples = samples and isinstance(job.task, Rollouts)
        self.rollouts: RolloutSource | None = None
        self._answering: Inference | None = None
        reserved = connect_rewards(job, runtime) if self._samples else 0
        self.train = with_frozen_scores(job, train, runtime)
        self.evaluation = evaluation and with_frozen_scores(job, evaluation, runtime)
        self._donated: list[DonatedVariables] = []
        job.choose_token_rows(train)
        super().__init__(job, runtime, train.split, row_widths(job.task, train), reserved_bytes=reserved)
        training = job.config.training
        self.total_steps = training.steps or math.ceil(training.epochs * self.loader.order.steps_per_epoch)

    def _allocate(self) -> None:
        super()._allocate()
        store = self.store
        trained = {flat.name: flat for flat in store.flats if flat.trains}
        with self.runtime.strategy.scope(), without_broadcast():
            self.optimizer = Optimizer(
                {name: store.variables[flat] for name, flat in trained.items()},
                {name for name, flat in trained.items() if flat.holds_matrices},
                self.config.optimizer,
                scaled=self.runtime.precision == "float16",
                new_moment=lambda name, shape: store.zeros(trained[name], shape),
            )
        self.train_state = TrainState(self.optimizer, store)
        if self.plan.xla and "GPU" in self.runtime.local_devices[0]:
            by_card = zip(*map(store.copies_of, self.optimizer.state.values()), strict=True)
            self._donated = [DonatedVariables(copies) for copies in by_card]
        self.set_plan(self.plan)

    def _free(self) -> None:
        self.rollouts = None
        self._answering = None
        if self._donated:
            del self.runner, self.train_step
            self.inference = None
            gc.collect()  # Otherwise the programs' memory would be mistaken for the state's.
            tf.test.experimental.sync_devices()
            while self._donated:
                self._donated.pop().forget_freed_buffers()
        super()._free()

    def _rows_in_use(self) -> int:
        passes = (self, self.inference, self.rollouts and self.rollouts.sampler)
        return max(each.loader.most_rows() for each in passes if each)

    def set_plan(self, plan: Plan) -> None:
        """Switches to another plan, which must have the same level of sharding."""
        self.plan = plan
        self.model.recompute = plan.recompute
        self.loader = DataLoader(self.task, self.train, plan)
        self.train_step = TrainStep(self.task, self.model, self.gatherer, self.optimizer, plan.xla)
        self.runner = StepRunner(self.train_step, plan)
        self.inference = None
        if self.evaluation:
            self.inference_on(self.evaluation)
        if self._samples:
            self._prepare_sampling()

    def _plan_sampling(self, task: Task, split: Split, datasets: Iterable[Dataset | None]) -> Plan:
        """Sampling keeps no activations or gradients, so it takes many more rows at once than training."""
        width = max(row_widths(task, each)["tokens"] for each in datasets if each)
        target = self.planner.target
        target = replace(target, memory_bytes=target.memory_bytes - self.plan.footprint.moments)
        planner = Planner(task, self.model, split, {"tokens": width}, target)
        planner.levels = (self.plan.sharding,)  # The weights are in place already.
        rows = planner.plan().micro_batch_size
        return planner.plan_exactly(self.plan.sharding, max(1, rows >> self.shrinks), False)

    def _prepare_sampling(self) -> None:
        prompts = replace(self.train, split=replace(self.train.split, name=ROLLOUT_SPLIT))
        plan = self._plan_sampling(self.task, prompts.split, [prompts, self.evaluation])
        self.rollouts = RolloutSource(
            self.loader, Inference(self.task, self.model, prompts, self.runtime, plan)
        )
        if self.inference and self.evaluation:
            batch_size = plan.batch_size * self.rollouts.task.group_size
            self.inference.set_dataset(self.evaluation, replace(plan, batch_size=batch_size))

    def answer(self, task: Task, prompts: Dataset) -> list[dict[str, Any]]:
        """Predicts with the current weights. Every worker must call it, each time with the same prompts."""
        if self._answering is None:
            plan = self._plan_sampling(task, prompts.split, [prompts])
            self._answering = Inference(task, self.model, prompts, self.runtime, plan)
        return list(self._answering.predictions())

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config.optimizer, step, self.total_steps)

    @property
    def idle_steps(self) -> int:
        """1 if the first step changes no weight, since a warm-up starts from a rate of 0."""
        return int(self.learning_rate(1) == 0 < self.config.optimizer.learning_rate)

    def make_step(self, batch: HostBatch, rate_at: Callable[[int], float] | None = None) -> Step:
        rate_at = rate_at or self.learning_rate
        return batch.as_step(self.config.run.seed, rate_at(batch.number))

    def _load_batch(self, step: int) -> HostBatch:
        return (
            self.rollouts.load_batch(step, self.total_steps)
            if self.rollouts
            else self.loader.load_batch(step)
        )

    def calls(
        self, groups: Iterable[range], rate_at: Callable[[int], float] | None = None
    ) -> Generator[Prepared, None, None]:
        """Yields a call for each group of steps. It is prefetched, unless it depends on the weights."""

        def prepare(numbers: range) -> tuple[list[HostBatch], Call]:
            batches = [self._load_batch(number) for number in numbers]
            return batches, self.runner.prepare([self.make_step(batch, rate_at) for batch in batches])

        source = (prepare(numbers) for numbers in groups) if self.rollouts else prefetch(prepare, groups)
        with contextlib.closing(source) as prepared:
            since = time.perf_counter()
            for batches, call in prepared:
                yield Prepared(batches, call, time.perf_counter() - since)
                since = time.perf_counter()

    def state(self) -> dict[str, np.ndarray]:
        """On the chief, a copy of all that training changes. Every worker must call it."""
        return self.train_state.state_dict()

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.train_state.load_state_dict(arrays)

    def reset(self) -> None:
        """Puts the weights and the optimizer back to their state before step 1."""
        self.weights.load()
        self.train_state.reset_optimizer()
