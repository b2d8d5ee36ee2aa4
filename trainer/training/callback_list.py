"""A run's callbacks. What one raises is kept until the run has saved and its peers know to stop."""

import copy
import logging
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.callbacks.base import Callback, RunInfo, take_request
from trainer.config import Config
from trainer.config.loading import put_in_force
from trainer.errors import UserError
from trainer.runtime.devices import Runtime

logger = logging.getLogger("trainer")


def callbacks_of(config: Config, given: Sequence[Callback]) -> list[Callback]:
    """Those that gin names, then those that were passed."""
    put_in_force(config)
    named = [
        each() if callable(each) and not isinstance(each, Callback) else each
        for each in config.run.callbacks or ()
    ]
    callbacks = []
    for each in [*named, *given]:
        if not isinstance(each, Callback):
            raise UserError(f"{each!r} is among the callbacks, but is no instance of trainer.Callback.")
        callbacks.append(each)
    return callbacks


class Listeners:
    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        self.callbacks = list(callbacks)
        self.failure: BaseException | None = None
        self._stop = threading.Event()
        self._finishes = False
        self._has_started = False

    @property
    def want_checkpoints(self) -> bool:
        return any(type(each).on_checkpoint is not Callback.on_checkpoint for each in self.callbacks)

    def tell(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            try:
                getattr(callback, hook)(*copy.deepcopy(arguments))
            except BaseException as error:  # sys.exit must not cost the steps since the last save.
                if self.failure is None:
                    # Its text may hold a secret, and is shown when it is raised again.
                    logger.warning("%s.%s raised %s.", type(callback).__name__, hook, type(error).__name__)
                    self.failure = error
                self._stop.set()
            if request := take_request(callback):
                self._finishes |= request == "finish"
                self._stop.set()

    def start(self, run: RunInfo, stop: threading.Event, runtime: Runtime) -> None:
        """Every worker must call it. From here on, a request or a failure sets `stop`."""
        self._stop = stop
        self._has_started = True
        if not runtime.is_chief:
            self.callbacks = []
        self.tell("on_start", run)
        has_failed = runtime.gather(np.array([self.failure is not None], np.int64))[0, 0]
        if has_failed:
            raise self.failure or UserError(
                "A callback of worker 0 failed at the start; its log has the cause."
            )

    def agree_to_finish(self, runtime: Runtime) -> bool:
        """Every worker must call it, once they have agreed to stop."""
        return bool(runtime.gather(np.array([self._finishes and not self.failure], np.int64))[0, 0])

    def end(self, state: str, scores: dict[str, Any]) -> None:
        if self._has_started:
            self.tell("on_end", state, scores)

    def raise_any_failure(self) -> None:
        if self.failure:
            raise self.failure
