"""A model on its devices with its optimizer, ready to take steps."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

import numpy as np

from trainer.data.prefetch import ahead
from trainer.datasets.dataset import Dataset
from trainer.engine.feeds import Feed, Feeder
from trainer.engine.inference import Inference
from trainer.engine.runner import Call, StepRunner
from trainer.engine.sharded_step import ShardedStep
from trainer.engine.step import Step
from trainer.engine.train_step import TrainStep
from trainer.optim.schedules import learning_rate
from trainer.optim.updater import Updater
from trainer.planning.kernel_choice import choose_kernels
from trainer.planning.planner import Plan, Planner, Target, row_widths
from trainer.runs.guidance import with_guidance
from trainer.runs.job import Job
from trainer.runs.state import State
from trainer.runtime.devices import Runtime
from trainer.sharding.lending import ShardLender
from trainer.sharding.updater import ShardUpdater


class Prepared(NamedTuple):
    feeds: list[Feed]
    call: Call
    waited: float  # the seconds for which the input thread kept the loop waiting


class Session:
    def __init__(self, job: Job, runtime: Runtime, train: Dataset, evaluation: Dataset | None = None) -> None:
        self.job = job
        self.config = job.config
        self.runtime = runtime
        self.train = with_guidance(job, train, runtime)
        self.evaluation = evaluation and with_guidance(job, evaluation, runtime)
        # Planned on a model with no storage, so that one too large is refused before it is allocated.
        outline = job.outline(runtime.precision)
        self.kernel_choice = choose_kernels(job.config, outline.spec, runtime)
        widths = row_widths(job.task, train)
        target = Target.of(runtime, job.config)
        self.planner = Planner(job.task, outline, train.split, widths, target, self.kernel_choice.kernels)
        plan = self.planner.plan()
        self.model, self.weights = job.on_devices(runtime, plan)
        lender = self.model.lender
        self.shards = lender.shards if isinstance(lender, ShardLender) else None
        with runtime.strategy.scope():
            self.updater = self._new_updater()
        self._state = State(self.updater, self.shards, runtime)
        self.model.operations = self.kernel_choice.operations()
        self.adopt(plan)
        training = job.config.training
        self.total_steps = training.steps or math.ceil(training.epochs * self.feeder.order.steps_per_epoch)

    def _new_updater(self) -> Updater:
        scaled = self.runtime.precision == "float16"
        if self.shards:
            return ShardUpdater(self.model, self.shards, self.config.optimizer, scaled)
        trained = {parameter.path: parameter.variable for parameter in self.model.trained}
        return Updater(trained, self.config.optimizer, scaled)

    def _new_step(self, xla: bool) -> TrainStep | ShardedStep:
        task = self.job.task
        lender = self.model.lender
        if isinstance(lender, ShardLender) and isinstance(self.updater, ShardUpdater):
            return ShardedStep(task, self.model, self.updater, lender, self.runtime, xla)
        return TrainStep(task, self.model, self.updater, self.runtime, xla)

    def adopt(self, plan: Plan) -> None:
        task = self.job.task
        self.plan = plan
        self.model.recompute = plan.recompute
        self.feeder = Feeder(task, self.train, plan)
        self.train_step = self._new_step(plan.xla)
        self.runner = StepRunner(self.train_step, plan)
        self.inference = None
        if self.evaluation:
            self.inference = Inference(task, self.model, self.evaluation, self.runtime, plan)

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config.optimizer, step, self.total_steps)

    def step_of(self, feed: Feed, rate_at: Callable[[int], float] | None = None) -> Step:
        rate_at = rate_at or self.learning_rate
        return feed.as_step(self.config.run.seed, rate_at(feed.number))

    def calls(
        self, groups: Iterable[range], rate_at: Callable[[int], float] | None = None
    ) -> Generator[Prepared, None, None]:
        """A call for each group of steps, prepared ahead on the input thread."""

        def prepare(numbers: range) -> tuple[list[Feed], Call]:
            feeds = [self.feeder.feed(number) for number in numbers]
            return feeds, self.runner.prepare([self.step_of(feed, rate_at) for feed in feeds])

        with contextlib.closing(ahead(prepare, groups)) as prepared:
            since = time.perf_counter()
            for feeds, call in prepared:
                yield Prepared(feeds, call, time.perf_counter() - since)
                since = time.perf_counter()

    def state(self) -> dict[str, np.ndarray]:
        """On the chief, a copy of all that training changes. Every worker must call it."""
        return self._state.read()

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self._state.restore(arrays)

    def take_chiefs_weights(self, arrays: dict[str, np.ndarray]) -> None:
        self._state.take_chiefs_weights(arrays)

    def reset(self) -> None:
        """Back to before step 1."""
        self.weights.load()
        self._state.forget_updates()
