"""Prepares batches on a background thread while the device computes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def prefetch(
    prepare: Callable[[Key], Value], keys: Iterable[Key], depth: int = 4
) -> Generator[Value, None, None]:
    """`prepare` of each key, in order, computed on a thread up to `depth` keys early."""
    pool = ThreadPoolExecutor(1, "input")
    pending: deque[Future[Value]] = deque()
    try:
        for key in keys:
            pending.append(pool.submit(prepare, key))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
