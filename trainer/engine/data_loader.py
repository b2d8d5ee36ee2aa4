"""The data loader, which draws each step's examples and lays them out as arrays for the devices."""

import functools
from dataclasses import dataclass, field

import numpy as np

from trainer.data.batching import layout
from trainer.data.batching.layout import Layout, Limits
from trainer.data.batching.order import MixedOrder, Order, hashed
from trainer.data.batching.packing import Placement
from trainer.data.dataset import SOURCE, Dataset
from trainer.data.examples import HELD_OUT, Examples, spans
from trainer.engine.expert_load import expert_terms
from trainer.engine.step import Step
from trainer.errors import UserError
from trainer.planning.planner import Plan, row_widths
from trainer.tasks.base import Task
from trainer.tasks.parts import Batching, get_part
from trainer.tasks.rollouts import ROLLOUT_SPLIT, Rollouts

SAMPLED_STEPS = 48
_QUEUED_BATCHES = 8  # Continuous batching gets this many at once, so that rows are there to fill its slots.
_HOST_ONLY = ("examples/record", "examples/digest", SOURCE, HELD_OUT)
_MOST_INDICES = 2**30  # A task may double an index, which must still fit in int32.


@dataclass(frozen=True)
class HostBatch:
    """The examples of one step, laid out. Its arrays are [replicas, micro-batches, ...]."""

    number: int  # the step number, from 1
    placement: Placement
    arrays: dict[str, np.ndarray]
    weights: dict[str, float]  # each loss term's denominator, over the whole step
    size: int  # the examples or records drawn, in the unit of Training.batch_size
    metrics: dict[str, float] = field(default_factory=dict)  # to log, where the host knows them already

    def as_step(self, seed: int, learning_rate: float) -> Step:
        (key,) = hashed(seed, np.array([self.number])) >> np.uint64(33)
        return Step(
            examples=self.arrays,
            micro_batches=np.int32(self.placement.used_micro_batches),
            dropout_key=np.int32(key),
            learning_rate=np.float32(learning_rate),
            loss_weights={
                term: np.float32(1 / weight if weight else 0) for term, weight in self.weights.items()
            },
        )


def find_record_starts(task: Task, dataset: Dataset) -> np.ndarray | None:
    """Each record's first example and then the total, if the task keeps a record's examples together."""
    if get_part(task, Batching).examples_per_record <= 1:
        return None
    return np.flatnonzero(np.diff(dataset.examples.column("examples/record"), prepend=-1, append=-1))


class DataLoader:
    """Training steps are shuffled; any other pass goes through the file in order, once."""

    def __init__(self, task: Task, dataset: Dataset, plan: Plan) -> None:
        self.task = task
        self.dataset = dataset
        self.plan = plan
        self.shuffled = dataset.split.name in ("train", ROLLOUT_SPLIT)
        self.batching = get_part(task, Batching)
        self._expert_terms = expert_terms(task) if dataset.split.name == "train" else {}
        self._starts = find_record_starts(task, dataset)
        count = len(dataset.examples)
        batch_size = plan.batch_size * (_QUEUED_BATCHES if plan.prefill_rows and not self.shuffled else 1)
        max_examples = batch_size
        if self._starts is not None:
            count = len(self._starts) - 1
            max_examples *= int(np.diff(self._starts).max())
        self.order: Order | MixedOrder = Order(count, batch_size, task.config.run.seed)
        if self.shuffled and dataset.sources:
            self.order = self._make_mixed_order()
        else:
            max_examples = min(max_examples, len(dataset.examples))
        if self.shuffled:
            max_examples *= get_part(task, Rollouts).group_size
        limits = Limits(
            batch_size=max_examples,
            replicas=plan.replicas,
            micro_batch_size=max_examples if plan.prefill_rows else plan.micro_batch_size,
            packed=plan.packed and self.batching.packs(dataset.split),
            shapes=plan.shapes,
            widest=row_widths(task, dataset),
            shortest=dataset.examples.streams["tokens"]["shortest"],
            max_label_positions=functools.partial(self.batching.max_label_positions, dataset.split),
        )
        spread = np.unique(np.linspace(1, self.order.steps_per_epoch, SAMPLED_STEPS).astype(int))
        sampled = range(1, SAMPLED_STEPS + 1) if self.shuffled else spread.tolist()
        self.sample = [self.examples(step) for step in sampled]
        self.layout = Layout(limits, self.sample)

    def _make_mixed_order(self) -> MixedOrder:
        sources = self.dataset.examples.column(SOURCE)
        firsts = sources if self._starts is None else sources[self._starts[:-1]]
        counts = np.bincount(firsts, minlength=len(self.dataset.sources))
        if not counts.all():
            path = self.dataset.sources[counts.argmin()].split.path
            raise UserError(f"Data.eval_share leaves nothing of {path} to train on. Set Data.eval instead.")
        weights = list((self.task.config.data.mixture or {}).values())
        return MixedOrder(counts.tolist(), weights, self.plan.batch_size, self.task.config.run.seed)

    def _draw_indices(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the step's examples or records, and in a mixture each one's pass over its file."""
        if isinstance(self.order, MixedOrder):
            return self.order.draws(step)
        if self.shuffled:
            which = self.order.examples(step)
        else:
            size = self.order.batch_size
            which = np.arange((step - 1) * size, min(step * size, self.order.count))
        return which, np.zeros_like(which)

    def _take(self, which: np.ndarray, passes: np.ndarray) -> Examples:
        if self._starts is not None:
            lengths = self._starts[which + 1] - self._starts[which]
            which = spans(self._starts[which], lengths)
            passes = np.repeat(passes, lengths)
        examples = self.dataset.examples.take(which)
        if not passes.any():
            return examples
        # An example may be drawn twice in a step. Copies with one index would attend to each other.
        total = self.dataset.examples.layout["count"]
        shift = total * (passes % max(1, _MOST_INDICES // total))
        return examples.updated({"examples/index": examples["examples/index"] + shift})

    def draw(self, step: int) -> Examples:
        """The step's examples as the token cache holds them."""
        return self._take(*self._draw_indices(step))

    def _load_examples(self, step: int) -> tuple[Examples, int]:
        which, passes = self._draw_indices(step)
        split = self.dataset.split
        examples = self.batching.collate(self._take(which, passes), split, self.order.epoch(step))
        if self.shuffled and isinstance(self.task, Rollouts):
            examples = self.task.copy_prompts(examples, step)
            if split.name != ROLLOUT_SPLIT:
                examples = self.task.placeholder_examples(examples, step)
        return examples, len(which)

    def examples(self, step: int) -> Examples:
        return self._load_examples(step)[0]

    def lay_out(self, step: int, examples: Examples, size: int) -> HostBatch:
        placement = self.layout.place(examples)
        arrays = {name: array for name, array in placement.arrays().items() if name not in _HOST_ONLY}
        split = self.dataset.split
        weights = self.task.weights(examples) if split.name == "train" or split.labelled else {}
        return HostBatch(step, placement, arrays, weights | self._expert_terms, size)

    def load_batch(self, step: int) -> HostBatch:
        return self.lay_out(step, *self._load_examples(step))

    def most_rows(self) -> int:
        """The most rows that a micro-batch of the sampled steps has."""
        return max(self.layout.place(examples).shape.rows for examples in self.sample)

    def typical_step(self) -> tuple[Placement, float]:
        """A step of median size, and the share of real tokens over the sampled steps."""
        placements = sorted(map(self.layout.place, self.sample), key=layout.computed_tokens)
        share = sum(map(layout.real_tokens, self.sample)) / sum(map(layout.computed_tokens, placements))
        return placements[len(placements) // 2], share
