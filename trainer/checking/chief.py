"""Work that the chief does alone, while the other workers wait for as long as it takes."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from trainer.errors import Interrupted, TrainerError, UserError
from trainer.runtime.devices import Runtime

Result = TypeVar("Result")

_POLL_SECONDS = 0.2
_BUSY = -1
_ERRORS = {error.exit_code: error for error in (TrainerError, UserError, Interrupted)}


def _share_state(runtime: Runtime, state: int) -> int:
    return int(runtime.gather(np.array([state], np.int64))[0, 0])


def run_on_chief(runtime: Runtime, work: Callable[[], Result]) -> Result | None:
    """Every worker must call it, and all but the chief get None. `work` must hold no collective.

    One long wait would pass Hardware.peer_timeout_seconds, so the chief keeps saying that it is busy.
    """
    if runtime.workers == 1:
        return work()
    if not runtime.is_chief:
        while (state := _share_state(runtime, 0)) == _BUSY:
            pass
        if state:
            raise _ERRORS[state]("The chief has ended the check; its log has the cause.")
        return None

    done = threading.Event()

    def report_busy() -> None:
        while not done.wait(_POLL_SECONDS):
            _share_state(runtime, _BUSY)

    exit_code = TrainerError.exit_code
    with ThreadPoolExecutor(1) as thread:
        reporting = thread.submit(report_busy)
        try:
            result = work()
            exit_code = 0
            return result
        except TrainerError as error:
            exit_code = error.exit_code
            raise
        finally:
            done.set()
            reporting.result()
            _share_state(runtime, exit_code)


def broadcast_from_chief(runtime: Runtime, work: Callable[[], Any]) -> Any:
    """As `run_on_chief`, but every worker gets the result, which must be small and fit for JSON."""
    text = json.dumps(run_on_chief(runtime, work)).encode()
    size = _share_state(runtime, len(text))
    characters = np.resize(np.frombuffer(text, np.uint8), size).astype(np.int64)
    return json.loads(runtime.gather(characters)[0].astype(np.uint8).tobytes())
