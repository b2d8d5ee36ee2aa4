"""Evaluation and prediction: every example once, in the file's order, on all replicas."""

import contextlib
import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import more_itertools
import numpy as np
import tensorflow as tf

from trainer.data.batching.prefetch import prefetch
from trainer.data.dataset import Dataset
from trainer.data.examples import Examples, stream_of
from trainer.engine.data_loader import DataLoader, HostBatch
from trainer.engine.expert_load import summarise_load
from trainer.engine.packed import Inputs, Packed, Transfer, pack
from trainer.engine.programs import Program, Run
from trainer.engine.replicas import ReplicaFunction, compiled_pass
from trainer.errors import UserError
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch, GenerationSlots
from trainer.models.generation.logits import NOT_FINITE
from trainer.models.transformer import Transformer
from trainer.parallel.data_parallel import DataParallel
from trainer.planning.planner import Plan
from trainer.runtime.devices import Runtime
from trainer.tasks.base import MEASURE, Outputs, Scores, Task, total_loss
from trainer.tasks.language import GeneratingTask
from trainer.tasks.parts import PretrainedHead, get_part
from trainer.tasks.rollouts import ROLLOUT_SPLIT
from trainer.tokenization.tokenizer import TRUNCATED

_REMEDY = 'Check the model\'s weights, or use Hardware.precision="bfloat16" or "float32".'


class Inferred(NamedTuple):
    outputs: dict[str, Any]  # the task's new fields
    losses: dict[str, Any]  # each term's sum
    nans: tuple[Any, ...] = ()  # 1 for each result of `forward` that holds NaN, where no output would show it


def to_numpy(tensor: tf.Tensor) -> np.ndarray:
    """Floats as float32, and other numbers as int64. NumPy does not count bfloat16 among its floats."""
    return tensor.numpy().astype(np.float32 if tensor.dtype.is_floating else np.int64)


def _select_floats(structure: Any) -> list[tf.Tensor]:
    return [
        each for each in tf.nest.flatten(structure) if isinstance(each, tf.Tensor) and each.dtype.is_floating
    ]


@dataclass
class _LossTotals:
    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    weights: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, batch: HostBatch, inferred: Inferred) -> None:
        for term, weight in batch.weights.items():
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
        self.runtime = runtime
        assert isinstance(model.gatherer, DataParallel)
        self.gatherer = model.gatherer
        self.dataset = dataset
        self.plan = plan
        self._programs: dict[GenerationSlots | None, Program] = {}
        self.set_dataset(dataset, plan)
        self.transfer = Transfer(runtime)
        self.after_batch: Callable[[int, int], None] = lambda done, total: None

    def _make_program(self) -> Program:
        runtime = self.runtime
        collectives = self.gatherer.collectives
        xla = self.plan.xla
        forward = compiled_pass(self._forward, runtime, collectives, xla, self.gatherer.by_block)

        def on_replica(micro_batch: Packed) -> Inferred:
            return forward(self.gatherer.all_gather(self.gatherer.gathered), micro_batch)

        traced_replica = ReplicaFunction(on_replica, runtime, False, collectives)

        def on_replicas(run: Run, micro_batches: list[Packed]) -> Inferred:
            """One micro-batch on each local replica. The results are [local replicas, ...]."""
            inferred = run(traced_replica, [(each,) for each in micro_batches])
            return tf.nest.map_structure(lambda *values: tf.stack(values), *inferred)

        titles = {"predict": "prediction", ROLLOUT_SPLIT: "sampling"}
        title = titles.get(self.dataset.split.name, "evaluation")
        return Program(title, on_replicas, self.model, runtime, xla, collectives.detached)

    def set_dataset(self, dataset: Dataset, plan: Plan) -> None:
        """Switches to another dataset of the same split. What was traced for each number of slots is kept."""
        self.dataset = dataset
        self.plan = plan
        self.loader = DataLoader(self.task, dataset, plan)
        if plan.generation_slots not in self._programs:
            self._programs[plan.generation_slots] = self._make_program()
        self.program = self._programs[plan.generation_slots]

    def infer(self, batch: Batch) -> Inferred:
        split = self.dataset.split
        hidden = self.task.forward(self.model, batch, DropoutRng())
        losses = self.task.losses(self.model, hidden, batch, DropoutRng()) if split.labelled else {}
        outputs = self.task.outputs(self.model, hidden, batch, split)
        if _select_floats([outputs, losses]) or isinstance(self.task, GeneratingTask):
            return Inferred(outputs, losses)
        # An argmax or a comparison turns NaN into a label that looks like any other.
        nans = (tf.reduce_any(tf.math.is_nan(each)) for each in _select_floats(hidden))
        return Inferred(outputs, losses, tuple(tf.cast(each, tf.int32) for each in nans))

    def _forward(self, full_params: list[tf.Tensor], micro_batch: Packed) -> Inferred:
        batch = Batch(micro_batch.unpack())
        batch.generation_slots = self.plan.generation_slots
        with self.gatherer.unsharded(full_params):
            return self.infer(batch)

    def prepare(self, number: int) -> tuple[HostBatch, list[Inputs]]:
        """Loads a batch and copies each of its micro-batches to the devices. The input thread calls it."""
        batch = self.loader.load_batch(number)
        static = self.plan.traces_each_shape
        packed = pack(batch.arrays, 2, static)
        shape = (packed.buffer.shape[-1] if static else None,)
        used = range(batch.placement.used_micro_batches)
        return batch, [self.transfer.send(packed.row(np.s_[:, index]), shape) for index in used]

    def _run(self, batch: HostBatch, micro_batches: list[Inputs]) -> Inferred:
        """Runs a batch, and returns all workers' results as [replicas, micro-batches, ...]."""
        unused = batch.placement.shape.micro_batches - len(micro_batches)
        calls = [self.program(inputs) for inputs in micro_batches]

        def gathered(*results: tf.Tensor) -> np.ndarray:
            local = np.stack([to_numpy(result) for result in results], 1)
            everyone = self.runtime.hosts.all_gather_array(local)
            by_replica = everyone.reshape(-1, *local.shape[1:])
            padding = [(0, 0), (0, unused)] + [(0, 0)] * (local.ndim - 2)
            return np.pad(by_replica, padding) if unused else by_replica

        return tf.nest.map_structure(gathered, *calls)

    def run_batches(self, batches: int | None = None) -> Generator[tuple[HostBatch, Inferred], None, None]:
        count = batches or self.loader.order.steps_per_epoch
        numbers = range(1, count + 1)
        # For one batch, starting a thread would only add to the wait.
        source = prefetch(self.prepare, numbers) if count > 1 else (self.prepare(each) for each in numbers)
        with contextlib.closing(source) as prepared:
            for batch, micro_batches in prepared:
                yield batch, self._run(batch, micro_batches)
                self.after_batch(batch.number, count)

    def _collect(self, batch: HostBatch, inferred: Inferred) -> Examples:
        examples = batch.placement.collect(inferred.outputs)
        self._check_finite(examples, inferred)
        return examples

    def run_batch(self, number: int) -> Examples:
        """One batch's examples, with the task's outputs as further fields."""
        batch, micro_batches = self.prepare(number)
        return self._collect(batch, self._run(batch, micro_batches))

    def _run_examples(
        self, totals: _LossTotals, batches: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        with contextlib.closing(self.run_batches(batches)) as inferences:
            for batch, inferred in inferences:
                examples = self._collect(batch, inferred)
                totals.add(batch, inferred)
                yield from examples.one_by_one()

    def _check_finite(self, examples: Examples, inferred: Inferred) -> None:
        """Outputs are checked once they are collected, since those of padding may be anything."""
        path = self.dataset.split.path
        for name in inferred.outputs:
            values = examples[name]
            is_faulty = values == NOT_FINITE if name == "examples/generated" else ~np.isfinite(values)
            faults = np.nonzero(is_faulty)[0]
            if len(faults):
                stream = stream_of(name)
                example = faults[0] if stream == "examples" else examples.owners(stream)[faults[0]]
                row = examples.fields.get("examples/record", examples["examples/index"])[example] + 1
                raise UserError(f"The model's scores for row {row} of {path} are not finite. {_REMEDY}")
        has_finite_losses = all(np.isfinite(sums).all() for sums in inferred.losses.values())
        if not has_finite_losses or any(flags.any() for flags in inferred.nans):
            raise UserError(f"The model's scores for {path} are not finite. {_REMEDY}")

    def _group_by_record(self, examples: Iterator[dict[str, np.ndarray]]) -> Iterator[tuple[Any, Outputs]]:
        """Pairs the examples with the rows that they came from. Blocks of running text have none."""
        if self.dataset.records is None:
            yield from ((None, [example]) for example in examples)
            return
        records = iter(self.dataset.records)
        for row_index, group in itertools.groupby(examples, key=lambda example: example["examples/record"]):
            yield next(record for number, record in records if number == row_index), list(group)

    def predictions(self) -> Iterator[dict[str, Any]]:
        for record, outputs in self._group_by_record(self._run_examples(_LossTotals())):
            row_index = outputs[0].get("examples/record", outputs[0]["examples/index"])
            prediction = {"row": int(row_index) + 1} | self.task.predict(record, outputs)
            if any(output.get(TRUNCATED) for output in outputs):
                prediction["truncated"] = True
            yield prediction

    def _run_corpus(self, batches: int | None) -> Iterator[tuple[Any, Outputs]]:
        if self.dataset.corpus is None:
            return
        over_corpus = copy.copy(self)  # It shares the traced program.
        over_corpus.set_dataset(self.dataset.corpus, self.plan)
        yield from over_corpus._group_by_record(over_corpus._run_examples(_LossTotals(), batches))

    def evaluate(self, batches: int | None = None) -> Scores:
        totals = _LossTotals()
        results = more_itertools.countable(self._group_by_record(self._run_examples(totals, batches)))
        scores = self.task.score(itertools.chain(results, self._run_corpus(batches)))
        more_itertools.consume(results)  # A task that is scored by its loss alone has read none of them.
        losses = totals.means()
        metrics = (
            {"examples": results.items_seen}
            | (named_losses(losses) if losses else {})
            | get_part(self.task, PretrainedHead).metrics_from_losses(losses)
        )
        metrics |= scores.metrics
        if batches is None:  # A score over only the first rows of a file may well be undefined.
            self._check_metrics(metrics)
        return replace(scores, metrics=metrics)

    def _check_metrics(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if isinstance(value, float | np.floating) and not math.isfinite(value):
                raise UserError(
                    f"The score {name} on {self.dataset.split.path} is {value}, which is not finite."
                )


def named_losses(terms: dict[str, float]) -> dict[str, float]:
    """The total as `loss`, each term beside it when there are several, and the measures."""
    terms = summarise_load(terms)
    measures = {
        term.removeprefix(MEASURE): value for term, value in terms.items() if term.startswith(MEASURE)
    }
    parts = {f"{term}_loss": value for term, value in terms.items() if not term.startswith(MEASURE)}
    return {"loss": total_loss(terms)} | (parts if len(parts) > 1 else {}) | measures
