"""What every stage trains: the job with a few layers, on one batch that a CPU can get through."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainer.checking.layouts import Layout
from trainer.config import Config
from trainer.data import cache
from trainer.data.batching.order import Order
from trainer.data.batching.packing import ROW_STREAMS, pack
from trainer.data.dataset import Dataset
from trainer.data.examples import Examples, spans
from trainer.engine.data_loader import find_record_starts
from trainer.jobs.job import Job, training_job
from trainer.planning.planner import row_widths
from trainer.tasks.parts import Batching, get_part
from trainer.tasks.rollouts import Rollouts

LAYERS = 2  # so that one block feeds another
STEPS = 3
LEARNING_RATE = 1e-4

# A step of the reference is held to this much work, within the bounds on its tokens, padding included.
_STEP_FLOPS = 3e12
_FEWEST_TOKENS = 1024
_MOST_TOKENS = 4096
# Plain attention's memory grows with the square of a text's length.
_LONGEST_TEXT = 1024
_LOWEST_LENGTH_LIMIT = 256


@dataclass(frozen=True)
class Workload:
    config: Config
    batch: Dataset  # one step's examples. Every step takes them again, so one shape is compiled.
    parameters: int  # of the truncated model, and of a teacher that runs in each step
    layers: list[int]  # of each of its stacks


def build_job(config: Config) -> Job:
    return Job(config, "train", layers=LAYERS)


def remove_dropout(workload: Workload) -> Workload:
    model = replace(workload.config.model, dropout=0.0, attention_dropout=0.0, lora_dropout=0.0)
    return replace(workload, config=replace(workload.config, model=model))


def _count_longest_text(job: Job, train: Dataset) -> int:
    streams = train.examples.streams
    longest = max(streams[name]["longest"] for name in ROW_STREAMS if name in streams)
    return longest // get_part(job.task, Batching).texts_per_example


def _limit_lengths(job: Job, limit: int) -> Config:
    config = job.config
    data = replace(config.data, max_length=min(limit, job.task.encoder.max_length))
    if target_length := getattr(job.task, "max_target_length", None):
        data = replace(data, max_target_length=min(limit, target_length))
    unset = dict.fromkeys(config.parameters_that("depend_on_length"))
    return replace(config, data=data).with_parameters(unset)


def _draw_records(job: Job, train: Dataset) -> list[np.ndarray]:
    """The examples of each record in a batch. A record is one example, unless the task compares several."""
    starts = find_record_starts(job.task, train)
    if starts is None:
        starts = np.arange(len(train.examples) + 1)
    drawn = Order(len(starts) - 1, job.config.training.batch_size, job.config.run.seed).examples(1)
    return [spans(starts[[record]], starts[[record + 1]] - starts[[record]]) for record in drawn]


def _count_fitting_records(train: Dataset, records: list[np.ndarray], tokens: int) -> int:
    """How many of the first records fit in `tokens`, with each example padded to the longest."""
    rows = 0
    widths: dict[str, int] = {}
    for count, record in enumerate(records):
        rows += len(record)
        for stream, lengths in train.examples.take(record).lengths.items():
            if stream in ROW_STREAMS:
                widths[stream] = max(widths.get(stream, 0), int(lengths.max()))
        if rows * sum(widths.values()) > tokens:
            return count
    return len(records)


def _write_batch(train: Dataset, records: list[np.ndarray], folder: Path) -> Dataset:
    """Gives the batch its own token cache, so that a frozen model scores only these examples."""
    taken = train.examples.take(np.concatenate(records))
    fields = {name: values for name, values in taken.fields.items() if name != "examples/index"}
    folder.mkdir()
    layout = cache.write_examples(folder, [Examples(fields, taken.lengths)])
    return replace(train, examples=cache.TokenCache(folder, layout), sources=())


def prepare_workload(job: Job, train: Dataset, replicas: int, scratch: Path) -> Workload:
    """Cuts the full job and its data down. Every worker gets the same result, with no collective."""
    truncated = build_job(job.config)
    model = truncated.build("float32")
    models = filter(None, [model, model.teacher])
    parameters = sum(parameter.size for each in models for parameter in each.parameters.values())
    tokens = int(np.clip(_STEP_FLOPS / (6 * parameters), _FEWEST_TOKENS, _MOST_TOKENS))
    # With two records for each replica, all of them can have work, and can accumulate.
    fewest_records = min(2 * replicas, job.config.training.batch_size)
    batching = get_part(job.task, Batching)
    texts = fewest_records * batching.examples_per_record * batching.texts_per_example
    length_limit = int(np.clip(tokens // texts, _LOWEST_LENGTH_LIMIT, _LONGEST_TEXT))
    if _count_longest_text(job, train) > length_limit:
        job, train, _ = training_job(_limit_lengths(job, length_limit))

    records = _draw_records(job, train)
    # A prompt that is sampled from grows into many examples, which are far longer than itself.
    fitting = 0 if isinstance(job.task, Rollouts) else _count_fitting_records(train, records, tokens)
    records = records[: max(fewest_records, fitting)]
    config = replace(job.config, training=replace(job.config.training, batch_size=len(records), steps=STEPS))
    layers = [stack.layers for stack in truncated.architecture.spec.stacks]
    return Workload(config, _write_batch(train, records, scratch / "batch"), parameters, layers)


def _count_rows_a_replica(job: Job, dataset: Dataset, which: np.ndarray, layout: Layout) -> int:
    rows = len(which)
    if layout.packed:
        rows = int(pack(dataset.examples.take(which), row_widths(job.task, dataset)).max()) + 1
    return -(-rows // layout.replicas)


def scale_micro_batch(job: Job, train: Dataset, workload: Workload, planned: Layout) -> int | None:
    """A size at which the workload accumulates gradients, or None if the full job's batch needs none."""
    full_rows = _count_rows_a_replica(job, train, np.concatenate(_draw_records(job, train)), planned)
    if planned.micro_batch_size is None or full_rows <= planned.micro_batch_size:
        return None
    rows = _count_rows_a_replica(job, workload.batch, np.arange(len(workload.batch.examples)), planned)
    return min(planned.micro_batch_size, -(-rows // 2))
