"""TFRecord files of tf.train.Example. Each feature is a column."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from trainer.data import limits
from trainer.data.files.streams import open_bytes, tfrecord_checksum
from trainer.data.readers.part import LocatedCells, Part, locate_rows
from trainer.errors import UserError


def _decode_text(value: bytes) -> Any:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"bytes that are not UTF-8": len(value)}  # such as an image: refused only if it is used


def _read_values(feature: Any) -> list[Any]:
    kind = feature.WhichOneof("kind")
    if kind == "bytes_list":
        return [_decode_text(value) for value in feature.bytes_list.value]
    if kind == "float_list":  # as it was typed: 4.2, not float32's 4.199999809
        return [float(str(np.float32(value))) for value in feature.float_list.value]
    return list(feature.int64_list.value)


class TFRecord(Part):
    description = "TFRecord"
    may_omit_columns = True

    def __init__(self, file: Path) -> None:
        self.name = file.name
        self._file = file
        # Every feature is stored as a list. Only one that ever has several values is meant as one.
        self._is_list: dict[str, bool] = {}
        for features in self._examples():
            for name, feature in features.items():
                count = len(getattr(feature, feature.WhichOneof("kind") or "int64_list").value)
                self._is_list[name] = self._is_list.get(name, False) or count > 1
            if len(self._is_list) > limits.COLUMNS:
                raise limits.too_wide(self.name)
        self.columns = sorted(self._is_list)

    def _damaged(self, number: int, cause: str) -> UserError:
        return UserError(
            f"{self._file} is a damaged or cut-off TFRecord file, at record {number} ({cause}). "
            "Copy it again. If it is compressed, it must be with gzip."
        )

    def _records(self) -> Iterator[tuple[int, bytes]]:
        """TensorFlow's own reader allocates whatever length a record claims, and aborts if that fails."""
        with open_bytes(self._file) as stream:
            for number in itertools.count(1):
                if not (header := stream.read(12)):
                    return
                if header[8:] != tfrecord_checksum(header[:8]):
                    raise self._damaged(number, "its length fails its checksum")
                length = int.from_bytes(header[:8], "little")
                if length > limits.RECORD_CHARACTERS:
                    raise UserError(
                        f"{self._file}: TFRecord record {number} claims {length:,} bytes, which is past the "
                        f"limit of {limits.RECORD_CHARACTERS:,}. Copy the file again, or split the record."
                    )
                record = stream.read(length)
                if stream.read(4) != tfrecord_checksum(record):
                    raise self._damaged(number, "it ends early, or fails its checksum")
                yield number, record

    def _examples(self) -> Iterator[Mapping[str, Any]]:
        import tensorflow as tf  # The other readers need none of it.

        for number, record in self._records():
            try:
                example = tf.train.Example.FromString(record)
                example.DiscardUnknownFields()
                if example.ByteSize() < len(record):
                    raise DecodeError("it has other fields, as a SequenceExample does")
            except DecodeError as error:
                raise UserError(f"{self._file} record {number} is no tf.train.Example ({error}).") from error
            yield example.features.feature

    def _cells(self, features: Mapping[str, Any]) -> list[Any]:
        cells = []
        for name in self.columns:
            values = _read_values(features[name]) if name in features else None
            cells.append(values if self._is_list[name] else next(iter(values or ()), None))
        return cells

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[LocatedCells]:
        return locate_rows(map(self._cells, self._examples()), self.name)
