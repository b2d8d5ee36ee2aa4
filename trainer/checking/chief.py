"""Work that the chief does alone, while the other workers wait for as long as it takes."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainer.errors import Interrupted, TrainerError, UserError
from trainer.runtime.devices import Runtime

_POLL_SECONDS = 0.2
_BUSY = -1
_ERRORS = {error.exit_code: error for error in (TrainerError, UserError, Interrupted)}


def run_on_chief(runtime: Runtime, work: Callable[[], Any]) -> Any:
    """Every worker must call this, and gets the result as JSON data. `work` must hold no collective.

    One long wait would exceed Hardware.peer_timeout_seconds, so the chief keeps reporting that it is busy.
    """
    if runtime.workers == 1:
        return runtime.hosts.broadcast(work())
    if not runtime.is_chief:
        while (state := runtime.hosts.broadcast(None)) == _BUSY:
            pass
        if state:
            raise _ERRORS[state]("The chief has ended the check; its log has the cause.")
        return runtime.hosts.broadcast(None)

    done = threading.Event()

    def report_busy() -> None:
        while not done.wait(_POLL_SECONDS):
            runtime.hosts.broadcast(_BUSY)

    exit_code = TrainerError.exit_code
    with ThreadPoolExecutor(1) as thread:
        reporting = thread.submit(report_busy)
        try:
            result = work()
            exit_code = 0
        except TrainerError as error:
            exit_code = error.exit_code
            raise
        finally:
            done.set()
            reporting.result()
            runtime.hosts.broadcast(exit_code)
    return runtime.hosts.broadcast(result)
