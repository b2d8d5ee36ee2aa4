"""Requests to stop or to save, which every worker must act on after the same step."""

import math
import threading
import time

from trainer.engine.runner import Queued
from trainer.engine.step import Requests
from trainer.runtime.devices import Runtime


class RequestPoll:
    """A signal asks to stop, and the chief's clock asks to save."""

    def __init__(self, runtime: Runtime, stop: threading.Event, save_every_minutes: float | None) -> None:
        self.runtime = runtime
        self.stop = stop
        self.save_every_seconds = 60 * (save_every_minutes or math.inf)
        self._saved_at = time.monotonic()
        self._in_flight: Queued | None = None
        self._saved_since_in_flight = False

    def own(self) -> Requests:
        is_due = time.monotonic() - self._saved_at >= self.save_every_seconds
        return Requests(stop=self.stop.is_set(), save=self.runtime.is_chief and is_due)

    def agreed(self, queued: Queued) -> Requests:
        """What all workers will do after this call."""
        if self.runtime.workers == 1:
            return self.own()
        # From the previous call's figures: waiting for those leaves the device a step to work on.
        summed = self._in_flight.figures()[-1].requests if self._in_flight else Requests()
        agreed = Requests(stop=bool(summed.stop), save=bool(summed.save) and not self._saved_since_in_flight)
        self._in_flight = queued
        self._saved_since_in_flight = False
        return agreed

    def note_save(self) -> None:
        self._saved_at = time.monotonic()
        self._saved_since_in_flight = True
