"""Keeps a task's records on disk, so that evaluation and prediction never reread the user's file."""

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


class RecordFile:
    """A sequence of records that can be iterated many times, with one chunk in memory.

    Records can be any Python objects, so they are pickled. That is safe because the file has no name: only
    this process can write to it, and it is deleted when the process ends.
    """

    def __init__(self, chunks: Iterable[list[Any]]) -> None:
        folder = storage.cache_folder()  # /tmp may be a RAM disk
        self._chunks: list[_Span | list[Any]] = []
        with storage.annotate_disk_errors(str(folder)), tempfile.TemporaryFile(dir=folder) as file:
            for chunk in chunks:
                try:
                    data = pickle.dumps(chunk)
                except (pickle.PicklingError, AttributeError, TypeError):  # such as a local class's objects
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
