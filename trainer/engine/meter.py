"""Turns the steps since the last log point into a line of metrics."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.data.layout import computed_tokens, real_tokens
from trainer.engine.feeds import Feed
from trainer.engine.flops import FlopCounter
from trainer.engine.inference import named_losses


class Meter:
    """Holds the devices' figures unread until asked, since reading one waits for its step to end."""

    def __init__(self, flops: FlopCounter, peak_flops: float | None, window: dict[str, float]) -> None:
        self.flops, self.peak_flops = flops, peak_flops
        # Sums since the last line. They are checkpointed, so that a resumed run logs the same means.
        self.window: dict[str, float] = Counter(window)  # type: ignore[assignment]
        self.latest: dict[str, float] = {"skipped_in_a_row": 0}
        self.longest_skip = 0.0
        self._unread: list[dict[str, tf.Tensor]] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self._work: Counter[str] = Counter()
        self._since = time.perf_counter()

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def add(self, feeds: Sequence[Feed], figures: dict[str, tf.Tensor], waited: float) -> None:
        self._unread.append(figures)
        self._work.update({"waited": waited})  # type: ignore[dict-item]
        for feed in feeds:
            examples = feed.placement.examples
            self._work.update(
                examples=len(examples),
                real=real_tokens(examples),
                computed=computed_tokens(feed.placement),
                flops=self.flops(examples),
            )

    def read(self) -> None:
        for figures in self._unread:
            columns = {name: values.numpy().tolist() for name, values in figures.items()}
            for values in zip(*columns.values(), strict=True):
                self.latest = dict(zip(columns, values, strict=True))
                losses = {name: value for name, value in self.latest.items() if name.startswith("losses/")}
                counted = all(map(math.isfinite, losses.values()))
                for name, value in losses.items():
                    self.window[name] += value if counted else 0
                self.window["counted"] += counted
                self.window["skipped"] += self.latest["skipped_in_a_row"] > 0
                self.longest_skip = max(self.longest_skip, self.latest["skipped_in_a_row"])
        self._unread.clear()

    def line(self, step: int, learning_rate: float, epoch: float) -> dict[str, Any]:
        self.read()
        seconds, work, window, latest = (
            time.perf_counter() - self._since,
            self._work,
            self.window,
            self.latest,
        )
        counted = window["counted"] or math.nan
        terms = {
            name.removeprefix("losses/"): total / counted for name, total in window.items() if "/" in name
        }
        line: dict[str, Any] = {"step": step, "epoch": round(epoch, 4)} | named_losses(terms)
        line |= {
            "learning_rate": learning_rate,
            "grad_norm": None if latest["skipped_in_a_row"] else latest["grad_norm"],
            "loss_scale": latest["loss_scale"],
            "skipped_steps": int(window["skipped"]),
            "tokens_per_second": work["real"] / seconds,
            "examples_per_second": work["examples"] / seconds,
            "real_token_share": work["real"] / work["computed"],
            "model_tflops": work["flops"] / seconds / 1e12,
            "mfu": work["flops"] / seconds / self.peak_flops if self.peak_flops else None,
            "input_wait_share": work["waited"] / seconds,
        }
        window.clear()
        self.restart_clock()
        return line
