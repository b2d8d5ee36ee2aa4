"""Captures a TensorFlow profile of the steps that Run.profile_steps names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from trainer import storage


class Profiler:
    def __init__(self, steps: list[int] | None, folder: Path | None) -> None:
        self.steps = steps
        self.folder = folder
        self._running = False

    def close(self) -> None:
        if self._running:
            self._running = False
            tf.test.experimental.sync_devices()
            with storage.annotate_disk_errors(str(self.folder)):
                tf.profiler.experimental.stop()

    @contextlib.contextmanager
    def trace_steps(self, first: int, last: int) -> Iterator[None]:
        """Profiles the block, which runs the steps `first` to `last`, if any of them was asked for."""
        if not (self.steps and self.folder and last >= min(self.steps) and first <= max(self.steps)):
            yield
            return
        if not self._running:
            tf.profiler.experimental.start(str(self.folder / "tensorboard"))
            self._running = True
        with tf.profiler.experimental.Trace("train", step_num=first, _r=1):
            yield
        if last >= max(self.steps):
            self.close()
