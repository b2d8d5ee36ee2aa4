"""A dataset's steps as arrays for the devices."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer.data import layout
from trainer.data.examples import Examples
from trainer.data.layout import Layout, Limits
from trainer.data.order import Order, hashed
from trainer.data.packing import Placement
from trainer.engine.datasets import Dataset
from trainer.engine.planning import Plan, row_widths
from trainer.tasks.base import Task

SAMPLED_STEPS = 48
_HOST_ONLY = ("examples/record", "examples/digest")


@dataclass(frozen=True)
class Feed:
    """One step. Its arrays are [replicas, micro-batches, ...]."""

    step: int
    placement: Placement
    arrays: dict[str, np.ndarray]
    weights: dict[str, float]


class Feeder:
    """Training steps are shuffled; any other pass goes through the file in order, once."""

    def __init__(self, task: Task, dataset: Dataset, plan: Plan) -> None:
        self.task, self.dataset, self.plan = task, dataset, plan
        self.shuffled = dataset.split.name == "train"
        self.order = Order(len(dataset.examples), plan.batch_size, task.config.run.seed)
        streams, steps = dataset.examples.streams, self.order.steps_per_epoch
        limits = Limits(
            batch_size=min(plan.batch_size, len(dataset.examples)),
            replicas=plan.replicas,
            micro_batch_size=plan.micro_batch_size,
            packed=plan.packed and task.packs(dataset.split),
            shapes=plan.shapes,
            widest=row_widths(task, dataset),
            shortest=streams["tokens"]["shortest"],
            most_picks=functools.partial(task.most_picks, dataset.split),
        )
        spread = np.unique(np.linspace(1, steps, SAMPLED_STEPS).astype(int))
        sampled = range(1, SAMPLED_STEPS + 1) if self.shuffled else spread.tolist()
        self.sample = [self.examples(step) for step in sampled]
        self.layout = Layout(limits, self.sample)

    def examples(self, step: int) -> Examples:
        size, count = self.order.batch_size, self.order.count
        which = (
            self.order.examples(step)
            if self.shuffled
            else np.arange((step - 1) * size, min(step * size, count))
        )
        return self.task.augment(
            self.dataset.examples.take(which), self.dataset.split, self.order.epoch(step)
        )

    def feed(self, step: int) -> Feed:
        examples = self.examples(step)
        placement = self.layout.place(examples)
        arrays = {name: array for name, array in placement.arrays().items() if name not in _HOST_ONLY}
        weights = self.task.weights(examples) if self.dataset.split.labelled else {}
        return Feed(step, placement, arrays, weights)

    def most_rows(self) -> int:
        """The tallest micro-batch among the sampled steps."""
        return max(self.layout.place(examples).shape.rows for examples in self.sample)

    def usual(self) -> tuple[Placement, float]:
        """A step of median size, and the share of real tokens over the sampled steps."""
        placements = sorted(map(self.layout.place, self.sample), key=layout.computed_tokens)
        share = sum(map(layout.real_tokens, self.sample)) / sum(map(layout.computed_tokens, placements))
        return placements[len(placements) // 2], share


def stacked(feeds: Sequence[Feed], rates: Sequence[float], seed: int) -> dict[str, np.ndarray]:
    """The arrays of one call to the training step: [steps, ...], with each step's scalars under `step/`."""
    arrays = {name: np.stack([feed.arrays[name] for feed in feeds]) for name in feeds[0].arrays}
    for term in feeds[0].weights:
        shares = [1 / feed.weights[term] if feed.weights[term] else 0.0 for feed in feeds]
        arrays[f"step/shares/{term}"] = np.array(shares, np.float32)
    return arrays | {
        "step/key": (hashed(seed, np.array([feed.step for feed in feeds])) >> np.uint64(33)).astype(np.int32),
        "step/micro_batches": np.array([feed.placement.used_micro_batches for feed in feeds], np.int32),
        "step/learning_rate": np.array(rates, np.float32),
    }
