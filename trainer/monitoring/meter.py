"""Averages the steps since the last log point into a line of metrics, with throughput and MFU."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.data.batching.layout import computed_tokens, real_tokens
from trainer.data.examples import Examples
from trainer.engine.data_loader import HostBatch
from trainer.engine.inference import named_losses
from trainer.engine.runner import Queued
from trainer.engine.step import StepMetrics
from trainer.planning.flops import FlopCounter
from trainer.runtime import catalogue
from trainer.runtime.devices import Runtime

_STORED_LOSS = "losses/"
_STORED_SUM = "sums/"
_STORED_COUNT = "counts/"


def _entries_under(prefix: str, record: dict[str, float]) -> dict[str, float]:
    return {name.removeprefix(prefix): value for name, value in record.items() if name.startswith(prefix)}


@dataclass
class Window:
    """Running sums since the last log point. They are checkpointed, so a resumed run logs the same means."""

    losses: dict[str, float] = field(default_factory=dict)
    counted: float = 0  # Steps whose loss was finite.
    skipped: float = 0
    # These are of the metrics that come with a batch. A step may lack any of them.
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, metrics: StepMetrics) -> None:
        is_finite = all(map(math.isfinite, metrics.losses.values()))
        for term, loss in metrics.losses.items():
            self.losses[term] = self.losses.get(term, 0) + (loss if is_finite else 0)
        self.counted += is_finite
        self.skipped += metrics.update.skipped_in_a_row > 0

    def mean_losses(self) -> dict[str, float]:
        return {term: total / (self.counted or math.nan) for term, total in self.losses.items()}

    def add_batch_metrics(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.sums[name] = self.sums.get(name, 0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def mean_batch_metrics(self) -> dict[str, float]:
        return {name: total / self.counts[name] for name, total in self.sums.items()}

    def to_json(self) -> dict[str, float]:
        groups = {_STORED_LOSS: self.losses, _STORED_SUM: self.sums, _STORED_COUNT: self.counts}
        entries = {prefix + name: value for prefix, group in groups.items() for name, value in group.items()}
        return entries | {"counted": self.counted, "skipped": self.skipped}

    @classmethod
    def from_json(cls, record: dict[str, float]) -> "Window":
        return cls(
            losses=_entries_under(_STORED_LOSS, record),
            counted=record.get("counted", 0),
            skipped=record.get("skipped", 0),
            sums=_entries_under(_STORED_SUM, record),
            counts=_entries_under(_STORED_COUNT, record),
        )


@dataclass
class _Throughput:
    """Counts the work that this process has done since the last log point."""

    since: float = field(default_factory=time.perf_counter)
    waited: float = 0
    examples: int = 0
    real_tokens: int = 0
    computed_tokens: int = 0
    flops: int = 0


def peak_flops(runtime: Runtime) -> float | None:
    """Returns the peak FLOP/s of all replicas, or None if it is unknown for this device and precision."""
    name = catalogue.known_name(runtime.device_name)
    if not name or runtime.precision == "float32":
        return None
    return catalogue.DEVICES[name].peak_tflops * 1e12 * runtime.replicas


class Meter:
    """Collects step metrics lazily, because reading one from a device blocks until its step has ended."""

    def __init__(self, count_flops: FlopCounter, peak_flops: float | None, window: Window) -> None:
        self.count_flops = count_flops
        self.peak_flops = peak_flops
        self.window = window
        self.longest_skip = 0
        self._latest: StepMetrics | None = None
        self._unread: list[Queued] = []
        self._uncounted: list[HostBatch] = []
        self._work = _Throughput()

    def add(self, batches: Sequence[HostBatch], queued: Queued, waited: float) -> None:
        self._unread.append(queued)
        self._uncounted += batches
        self._work.waited += waited
        for batch in batches:
            self.window.add_batch_metrics(batch.metrics)

    def _count_work(self) -> None:
        """Counts the tokens and FLOPs of many steps at once, because each NumPy call has a fixed overhead."""
        batches, self._uncounted = self._uncounted, []
        if not batches:
            return
        lengths = [batch.placement.examples.lengths for batch in batches]
        examples = Examples(
            {}, {stream: np.concatenate([each[stream] for each in lengths]) for stream in lengths[0]}
        )
        self._work.examples += sum(batch.size for batch in batches)
        self._work.real_tokens += real_tokens(examples)
        self._work.computed_tokens += sum(computed_tokens(batch.placement) for batch in batches)
        self._work.flops += self.count_flops(examples)

    def synchronize(self) -> None:
        """Waits for every step that has been added, and reads its metrics."""
        self._count_work()
        for queued in self._unread:
            for metrics in queued.read_metrics():
                self.window.add(metrics)
                self.longest_skip = max(self.longest_skip, int(metrics.update.skipped_in_a_row))
                self._latest = metrics
        self._unread.clear()

    def latest(self) -> StepMetrics:
        self.synchronize()
        assert self._latest
        return self._latest

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock for work that is not training, once the steps in flight have ended."""
        self.synchronize()
        started = time.perf_counter()
        yield
        self._work.since += time.perf_counter() - started

    def take_line(self, step: int, learning_rate: float, epoch: float) -> dict[str, Any]:
        """Returns the next line of metrics.jsonl, and resets the running sums."""
        update = self.latest().update
        work = self._work
        seconds = time.perf_counter() - work.since
        line = {
            "step": step,
            "epoch": round(epoch, 4),
            **named_losses(self.window.mean_losses()),
            **self.window.mean_batch_metrics(),
            "learning_rate": learning_rate,
            "grad_norm": None if update.skipped_in_a_row else update.grad_norm,
            "loss_scale": update.loss_scale,
            "skipped_steps": int(self.window.skipped),
            "tokens_per_second": work.real_tokens / seconds,
            "examples_per_second": work.examples / seconds,
            "real_token_share": work.real_tokens / work.computed_tokens,
            "model_tflops": work.flops / seconds / 1e12,
            "mfu": work.flops / seconds / self.peak_flops if self.peak_flops else None,
            "input_wait_share": work.waited / seconds,
        }
        self.window = Window()
        self._work = _Throughput()
        return line
