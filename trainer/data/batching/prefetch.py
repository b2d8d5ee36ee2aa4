"""Prepares batches on a background thread while the device computes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")
_DEPTH = 4  # how many batches are prepared in advance


def prefetch(prepare: Callable[[Key], Value], keys: Iterable[Key]) -> Generator[Value, None, None]:
    """Yields `prepare(key)` for each key, in order."""
    pool = ThreadPoolExecutor(1, "input")
    pending: deque[Future[Value]] = deque()
    try:
        for key in keys:
            pending.append(pool.submit(prepare, key))
            if len(pending) > _DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
