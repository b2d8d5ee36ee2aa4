"""TFRecord files of tf.train.Example. Each feature is a column."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from trainer.data.readers.arrow import located
from trainer.data.readers.part import Located, Part
from trainer.data.readers.sources import is_gzip, open_bytes
from trainer.errors import UserError

_FRAME_BYTES = 16  # a record's length and two checksums


def _text(value: bytes) -> Any:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"bytes that are not UTF-8": len(value)}  # such as an image: refused only if it is used


def _values(feature: Any) -> list[Any]:
    kind = feature.WhichOneof("kind")
    if kind == "bytes_list":
        return [_text(value) for value in feature.bytes_list.value]
    if kind == "float_list":  # as it was typed: 4.2, not float32's 4.199999809
        return [float(str(np.float32(value))) for value in feature.float_list.value]
    return list(feature.int64_list.value)


class TFRecord(Part):
    description = "TFRecord"

    def __init__(self, file: Path) -> None:
        self.name = file.name
        self._file = file
        self._compression = "GZIP" if is_gzip(file) else ""
        with open_bytes(file) as stream:
            self._size = stream.seek(0, os.SEEK_END)
        # Every feature is stored as a list. Only one that ever has several values is meant as one.
        self._is_list: dict[str, bool] = {}
        for features in self._examples():
            for name, feature in features.items():
                count = len(getattr(feature, feature.WhichOneof("kind") or "int64_list").value)
                self._is_list[name] = self._is_list.get(name, False) or count > 1
        self.columns = sorted(self._is_list)

    def _examples(self) -> Iterator[Mapping[str, Any]]:
        import tensorflow as tf  # The other readers need none of it.

        options = tf.io.TFRecordOptions(self._compression)
        number = 1
        read = 0
        try:
            for record in tf.compat.v1.io.tf_record_iterator(str(self._file), options):
                example = tf.train.Example.FromString(record)
                example.DiscardUnknownFields()
                if example.ByteSize() < len(record):
                    raise DecodeError("it has other fields, as a SequenceExample does")
                yield example.features.feature
                number += 1
                read += len(record) + _FRAME_BYTES
            if read < self._size:  # TensorFlow takes a cut just after a record's length for the end
                raise tf.errors.DataLossError(None, None, "it ends within a record")
        except tf.errors.OpError as error:
            raise UserError(
                f"{self._file} is a damaged or cut-off TFRecord file, at record {number} ({error.message}). "
                "Copy it again. If it is compressed, it must be with gzip."
            ) from error
        except DecodeError as error:
            raise UserError(f"{self._file} record {number} is no tf.train.Example ({error}).") from error

    def _cells(self, features: Mapping[str, Any]) -> list[Any]:
        cells = []
        for name in self.columns:
            values = _values(features[name]) if name in features else None
            cells.append(values if self._is_list[name] else next(iter(values or ()), None))
        return cells

    def rows(self, skipped: Counter[str]) -> Iterator[Located]:
        return located(map(self._cells, self._examples()), self.name)
