"""SIGTERM and Ctrl-C as a request to stop after the current step."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from trainer.errors import Interrupted
from trainer.runtime.restart import RestartNeeded


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM or SIGINT sets. A second Ctrl-C raises KeyboardInterrupt."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested  # Python lets only the main thread handle signals.
        return
    seen: set[int] = set()

    def handle(number: int, frame: FrameType | None) -> None:
        # Schedulers repeat SIGTERM, which must not cut the last save short.
        if number == signal.SIGINT and number in seen:
            raise KeyboardInterrupt
        first = not seen
        seen.add(number)
        if first:  # A handler can interrupt another, and the event's lock is not re-entrant.
            requested.set()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield requested
    except RestartNeeded as needed:
        if requested.is_set():  # The restarted process would not know of the request to stop.
            raise Interrupted("Stopped. Run the same command again to resume.") from needed
        raise
    finally:
        for number, handler in previous.items():
            # None stands for a handler that was installed outside Python.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
