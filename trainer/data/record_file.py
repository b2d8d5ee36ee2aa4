"""Records set aside on the disk, so that scores and predictions never go back to the user's file."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trainer import storage


class _Span(NamedTuple):
    start: int
    size: int


class Spool:
    """Can be gone through any number of times, with one chunk in memory.

    A task's records are any Python objects, hence pickle. The file has no name, so only what this
    process wrote is ever loaded, and it goes with the process.
    """

    def __init__(self, chunks: Iterable[list[Any]]) -> None:
        folder = storage.cache_folder()  # the temporary folder may be in memory
        self._chunks: list[_Span | list[Any]] = []
        with storage.naming(str(folder)), tempfile.TemporaryFile(dir=folder) as file:
            for chunk in chunks:
                try:
                    data = pickle.dumps(chunk)
                except (pickle.PicklingError, AttributeError, TypeError):  # of a local class, say
                    self._chunks.append(chunk)
                    continue
                self._chunks.append(_Span(file.tell(), len(data)))
                file.write(data)
            self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)

    def __iter__(self) -> Iterator[Any]:
        for chunk in self._chunks:
            if isinstance(chunk, _Span):
                yield from pickle.loads(os.pread(self._descriptor, chunk.size, chunk.start))
            else:
                yield from chunk
