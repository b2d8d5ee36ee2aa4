"""Captures a TensorFlow profile of the steps that Run.profile_steps names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import tensorflow as tf

from trainer import storage


class Profiler:
    def __init__(self, steps: list[int] | None, folder: Path | None) -> None:
        self.steps = steps
        self.folder = folder
        self._running = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._running:
            self._running = False
            tf.test.experimental.sync_devices()
            with storage.annotate_disk_errors(str(self.folder)):
                tf.profiler.experimental.stop()

    @contextlib.contextmanager
    def covering(self, first: int, last: int) -> Iterator[None]:
        if not (self.steps and self.folder and last >= min(self.steps) and first <= max(self.steps)):
            yield
            return
        if not self._running:
            tf.profiler.experimental.start(str(self.folder / "tensorboard"))
            self._running = True
        with tf.profiler.experimental.Trace("train", step_num=first, _r=1):
            yield
        if last >= max(self.steps):
            self._stop()
