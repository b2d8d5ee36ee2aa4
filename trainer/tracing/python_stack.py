"""Spares deep Python code, such as tracing or importing TensorFlow, two system calls at many of its calls.

CPython keeps frames in chunks of 16 KiB. It maps a chunk when a call overflows the last one, and unmaps it
when that call returns. A hot call that happens to lie on such a boundary does so every time.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def call_in_large_chunk(function: Callable[..., Result], *arguments: Any) -> Result:
    return function(*arguments)


# A chunk's size is a power of two. This frame takes 256 KiB of one, and leaves as much to its callees.
call_in_large_chunk.__code__ = call_in_large_chunk.__code__.replace(co_stacksize=2**15)
