"""Evaluation and prediction: every example once, in the file's order, on all replicas."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import more_itertools
import numpy as np
import tensorflow as tf

from trainer.data.examples import Examples
from trainer.data.prefetch import ahead
from trainer.datasets.dataset import Dataset
from trainer.engine.feeds import Feed, Feeder
from trainer.engine.programs import Program, field_spec
from trainer.engine.replicas import ReplicaFunction, dealt
from trainer.engine.sharded_step import with_lent_weights
from trainer.layers.noise import Noise
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.planning.planner import Plan
from trainer.runtime.devices import Runtime
from trainer.sharding.lending import ShardLender
from trainer.tasks.base import MEASURE, Outputs, Scores, Task, total_loss


class Inferred(NamedTuple):
    outputs: dict[str, Any]  # the task's new fields
    losses: dict[str, Any]  # each term's sum


@dataclass
class _LossTotals:
    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    weights: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, feed: Feed, inferred: Inferred) -> None:
        for term, weight in feed.weights.items():
            self.sums[term] += float(inferred.losses[term].sum(dtype=np.float64))
            self.weights[term] += weight

    def means(self) -> dict[str, float]:
        return {
            term: float(self.sums[term] / weight) if weight else 0.0 for term, weight in self.weights.items()
        }


class Inference:
    def __init__(
        self, task: Task, model: Transformer, dataset: Dataset, runtime: Runtime, plan: Plan
    ) -> None:
        self.task = task
        self.model = model
        self.dataset = dataset
        self.runtime = runtime
        self.plan = plan
        self.feeder = Feeder(task, dataset, plan)
        if isinstance(model.lender, ShardLender):
            self.traced_infer = ReplicaFunction(
                with_lent_weights(self.infer, model.lender), runtime, xla=False
            )
        else:
            self.traced_infer = ReplicaFunction(self.infer, runtime, plan.xla)
        self.program = Program(self._on_replicas, self._specs_of, model, runtime)
        self.after_batch: Callable[[int, int], None] = lambda done, total: None

    def turn_to(self, dataset: Dataset) -> None:
        """Another dataset of the same split. What has been traced is kept."""
        self.dataset = dataset
        self.feeder = Feeder(self.task, dataset, self.plan)

    def infer(self, batch: Batch) -> Inferred:
        split = self.dataset.split
        hidden = self.task.forward(self.model, batch, Noise())
        losses = self.task.losses(self.model, hidden, batch, Noise()) if split.labelled else {}
        return Inferred(self.task.outputs(self.model, hidden, batch, split), losses)

    def _specs_of(self, arrays: dict[str, np.ndarray]) -> tuple[dict[str, tf.TensorSpec]]:
        leading = [self.runtime.replicas]
        static = self.plan.traces_each_shape
        return ({name: field_spec(name, array, leading, static) for name, array in arrays.items()},)

    def _on_replicas(self, arrays: Batch) -> Inferred:
        """One micro-batch on each local replica. The results are [local replicas, ...]."""
        strategy = self.runtime.strategy
        batches = dealt(
            self.runtime, lambda replica: {name: array[replica] for name, array in arrays.items()}
        )
        inferred = strategy.run(lambda batch: self.traced_infer(batch), [batches])
        return tf.nest.map_structure(
            lambda value: tf.stack(strategy.experimental_local_results(value)), inferred
        )

    def _run(self, feed: Feed) -> Inferred:
        """The results as [replicas, micro-batches, ...], from all workers."""
        used = feed.placement.used_micro_batches
        unused = feed.placement.shape.micro_batches - used
        calls = [
            self.program({name: array[:, index] for name, array in feed.arrays.items()})
            for index in range(used)
        ]

        def gathered(*results: tf.Tensor) -> np.ndarray:
            local = np.stack([result.numpy() for result in results], 1)
            everyone = self.runtime.gather(local.astype(np.float32 if local.dtype.kind == "f" else np.int64))
            padding = [(0, 0), (0, unused)] + [(0, 0)] * (local.ndim - 2)
            return np.pad(everyone.reshape(-1, *local.shape[1:]), padding)

        return tf.nest.map_structure(gathered, *calls)

    def batches(self, totals: _LossTotals | None = None, batches: int | None = None) -> Iterator[Examples]:
        """With the outputs as new fields."""
        count = batches or self.feeder.order.steps_per_epoch
        with contextlib.closing(ahead(self.feeder.feed, range(1, count + 1))) as feeds:
            for feed in feeds:
                inferred = self._run(feed)
                if totals:
                    totals.add(feed, inferred)
                yield feed.placement.collect(inferred.outputs)
                self.after_batch(feed.number, count)

    def _examples(self, totals: _LossTotals, batches: int | None = None) -> Iterator[dict[str, np.ndarray]]:
        for examples in self.batches(totals, batches):
            yield from examples.one_by_one()

    def _by_record(self, examples: Iterator[dict[str, np.ndarray]]) -> Iterator[tuple[Any, Outputs]]:
        """Pairs the examples with the rows that they came from. Blocks of running text have none."""
        if self.dataset.records is None:
            yield from ((None, [example]) for example in examples)
            return
        records = iter(self.dataset.records)
        for place, group in itertools.groupby(examples, key=lambda example: example["examples/record"]):
            yield next(record for number, record in records if number == place), list(group)

    def predictions(self) -> Iterator[dict[str, Any]]:
        for record, outputs in self._by_record(self._examples(_LossTotals())):
            place = outputs[0].get("examples/record", outputs[0]["examples/index"])
            yield {"row": int(place) + 1} | self.task.predict(record, outputs)

    def evaluate(self, batches: int | None = None) -> Scores:
        totals = _LossTotals()
        results = more_itertools.countable(self._by_record(self._examples(totals, batches)))
        scores = self.task.score(results)
        more_itertools.consume(results)  # a task that scores by its loss alone reads none of them
        losses = totals.means()
        metrics = {"examples": results.items_seen} | named_losses(losses) | self.task.from_losses(losses)
        return Scores(metrics | scores.metrics, scores.mistakes)


def named_losses(terms: dict[str, float]) -> dict[str, float]:
    """The total as `loss`, each term beside it when there are several, and the measures."""
    measures = {
        term.removeprefix(MEASURE): value for term, value in terms.items() if term.startswith(MEASURE)
    }
    parts = {f"{term}_loss": value for term, value in terms.items() if not term.startswith(MEASURE)}
    return {"loss": total_loss(terms)} | (parts if len(parts) > 1 else {}) | measures
