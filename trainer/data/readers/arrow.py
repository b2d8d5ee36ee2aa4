"""Arrow files, as the datasets library's `save_to_disk` writes them, and what Parquet shares with them."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.data.readers.part import Located, Part
from trainer.data.readers.sources import open_bytes
from trainer.errors import UserError

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def class_names_in(schema: Any) -> dict[str, list[str]]:
    """By column. The datasets library stores the names behind a ClassLabel's integers with the schema."""
    found = {}
    for column in schema.names:
        with contextlib.suppress(LookupError, ValueError, TypeError, AttributeError):
            feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature["names"] and isinstance(feature["names"], list):
                found[column] = [str(name) for name in feature["names"]]
    return found


def rows_in(batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def located(rows: Iterable[Any], name: str) -> Iterator[Located]:
    for number, values in enumerate(rows, 1):
        yield None if values.count(None) == len(values) else values, f"{name} row {number}"


class Arrow(Part):
    description = "Arrow"
    fills_with_nulls = True

    def __init__(self, file: Path) -> None:
        self.name = file.name
        self._file = file
        with self._open() as (schema, _):
            self.columns = schema.names
            self.class_names = class_names_in(schema)

    def _damaged(self, cause: object) -> UserError:
        return UserError(f"{self._file} is a damaged or cut-off Arrow file ({cause}). Save it again.")

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Iterable[Any]]]:
        import pyarrow.ipc  # Slow to import, and most jobs read no Arrow.

        with open_bytes(self._file) as stream:
            try:
                if stream.peek(6).startswith(b"ARROW1"):
                    reader = pyarrow.ipc.open_file(stream)
                    yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
                else:
                    reader = pyarrow.ipc.open_stream(stream)
                    yield reader.schema, self._to_the_end(reader, stream)
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
                raise self._damaged(error) from error

    def _to_the_end(self, batches: Iterable[Any], stream: Any) -> Iterator[Any]:
        """pyarrow takes a stream that is cut between two batches for a whole one."""
        yield from batches
        stream.seek(stream.tell() - len(_END_OF_STREAM))
        if stream.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
            raise self._damaged("it lacks its end")

    def rows(self, skipped: Counter[str]) -> Iterator[Located]:
        with self._open() as (_, batches):
            yield from located(rows_in(map(_validated, batches)), self.name)


def _validated(batch: Any) -> Any:
    batch.validate(full=True)  # damaged offsets would be followed into other memory
    return batch
