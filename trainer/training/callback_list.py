"""The hook that calls the users' callbacks."""

import copy
import json
import logging
import threading
from collections.abc import Sequence
from typing import Any

from trainer.callbacks import Callback, RunInfo, pop_request
from trainer.config import Config
from trainer.config.loading import put_in_force
from trainer.errors import UserError
from trainer.monitoring.metrics_writer import json_line
from trainer.runtime.devices import Runtime
from trainer.training.loop import Hook, HookContext

logger = logging.getLogger("trainer")


def build_callbacks(config: Config, given: Sequence[Callback]) -> list[Callback]:
    """The callbacks that Run.callbacks names, followed by those that were passed."""
    put_in_force(config)
    named = [
        each() if callable(each) and not isinstance(each, Callback) else each
        for each in config.run.callbacks or ()
    ]
    callbacks: list[Any] = [*named, *given]
    if wrong := [each for each in callbacks if not isinstance(each, Callback)]:
        raise UserError(f"{wrong[0]!r} is among the callbacks, but is no instance of trainer.Callback.")
    return callbacks


class CallbackList(Hook):
    """Calls the callbacks on the chief, and turns their requests into decisions of all workers.

    If a callback raises, its exception is held back until the run has saved and all workers have stopped.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.callbacks = list(callbacks)
        self.failure: BaseException | None = None
        self._stop = threading.Event()
        self._wants_finish = False
        self._has_started = False

    @property
    def wants_checkpoints(self) -> bool:
        return any(type(each).on_checkpoint is not Callback.on_checkpoint for each in self.callbacks)

    def call_event(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            try:
                getattr(callback, event)(*copy.deepcopy(arguments))
            except BaseException as error:  # sys.exit must not cost the steps since the last save.
                if self.failure is None:
                    # The message may hold a secret, so it is not shown until the error is raised again.
                    logger.warning("%s.%s raised %s.", type(callback).__name__, event, type(error).__name__)
                    self.failure = error
                self._stop.set()
            if request := pop_request(callback):
                self._wants_finish |= request == "finish"
                self._stop.set()

    def on_start(self, run: RunInfo, stop: threading.Event, runtime: Runtime) -> None:
        """Every worker must call it. From here on, a request or a failure sets `stop`."""
        self._stop = stop
        self._has_started = True
        if not runtime.is_chief:
            self.callbacks = []
        self.call_event("on_start", run)
        if runtime.hosts.any(self.failure is not None):
            raise self.failure or UserError(
                "A callback of worker 0 failed at the start; its log has the cause."
            )

    def after_step(self, context: HookContext) -> None:
        if context.line is not None:
            self.call_event("on_log", json.loads(json_line(context.line)))
        if context.scores:
            self.call_event("on_evaluation", context.step, context.scores.metrics)
        # A single worker has nobody to agree with, so a request takes effect at this very step.
        if context.session.runtime.workers == 1 and self._stop.is_set():
            context.requests = context.requests._replace(stop=True)
        if context.requests.stop and not context.is_last:
            self._apply_finish_request(context)

    def _apply_finish_request(self, context: HookContext) -> None:
        """Tells `finish` from `stop` before the checkpoint is saved, since that records the difference."""
        if not context.session.runtime.hosts.any(self._wants_finish and not self.failure):
            return
        if context.step <= context.session.idle_steps:
            # No weight has changed yet, so take another step. The request still stands after it.
            context.requests = context.requests._replace(stop=False)
            return
        context.is_finished_by_callback = True
        context.ends_early = True

    def on_end(self, state: str, scores: dict[str, Any]) -> None:
        if self._has_started:
            self.call_event("on_end", state, scores)

    def raise_any_failure(self) -> None:
        if self.failure:
            raise self.failure
