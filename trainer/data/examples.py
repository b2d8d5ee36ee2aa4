"""A ragged batch of examples, stored as one flat array for each field.

A field is named `stream/name`, and the fields of a stream have equal lengths. In `tokens`, `targets` and
`picks` (the label positions, where vocabulary logits are computed) an example has any number of entries. In
`examples` it has exactly one.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainer.errors import UserError

_INT32 = np.iinfo(np.int32)

RECORDS_A_CHUNK = 2048  # how many are encoded and written to the token cache at once
HELD_OUT = "examples/held_out"  # Running text has it, since its rows are divided before they become blocks.


def stream_of(field: str) -> str:
    return field.partition("/")[0]


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths, dtype=np.int64) - lengths


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenates `range(start, start + length)` for each start and length."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def _to_32_bits(name: str, values: np.ndarray) -> np.ndarray:
    # NumPy holds integers beyond 64 bits as objects.
    may_overflow = values.dtype.kind in "iuO" and not np.can_cast(values.dtype, np.int32)
    if may_overflow and values.size and (values.min() < _INT32.min or values.max() > _INT32.max):
        raise UserError(
            f"The field {name} holds {max(values.min(), values.max(), key=lambda each: abs(int(each)))}, but "
            "integers are stored in 32 bits. Give it as a float, or keep it in the task's record."
        )
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int32)


@dataclass(frozen=True)
class Examples:
    fields: dict[str, np.ndarray]
    lengths: dict[str, np.ndarray]

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Examples":
        """Builds examples from a list for each field, one item an example, as int32 or float32."""
        fields = {}
        lengths: dict[str, np.ndarray] = {}
        for name, column in columns.items():
            if stream_of(name) == "examples":
                fields[name] = _to_32_bits(name, np.asarray(column))
            else:
                sizes = np.fromiter(map(len, column), np.int64, len(column))
                if not np.array_equal(lengths.setdefault(stream_of(name), sizes), sizes):
                    first = next(other for other in columns if stream_of(other) == stream_of(name))
                    raise UserError(
                        f"The fields {first} and {name} differ in length for some example. "
                        "Give the fields of a stream equally many entries in each example."
                    )
                flat = list(itertools.chain.from_iterable(column))
                fields[name] = _to_32_bits(name, np.array(flat, dtype=None if flat else np.int32))
        if len({len(column) for column in columns.values()}) > 1:
            counts = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
            raise UserError(f"Each field needs one item for each example, but {counts}.")
        return cls(fields, lengths)

    def check_lengths(self, names: Iterable[str]) -> None:
        """Refuses a field of the wrong length, since its entries would be given to the wrong examples."""
        for name in names:
            stream = stream_of(name)
            wanted = self.lengths[stream].sum() if stream in self.lengths else len(self)
            if len(self.fields[name]) != wanted:
                raise UserError(
                    f"The field {name} has {len(self.fields[name])} entries, but its stream has {wanted}. "
                    "Give the fields of a stream equally many entries in each example."
                )

    def __len__(self) -> int:
        return len(self.lengths["tokens"])

    def __getitem__(self, field: str) -> np.ndarray:
        return self.fields[field]

    def positions(self, stream: str) -> np.ndarray:
        """Each entry's position within its example."""
        return spans(np.zeros(len(self), np.int64), self.lengths[stream])

    def owners(self, stream: str) -> np.ndarray:
        """The index of each entry's example within this set."""
        return np.repeat(np.arange(len(self)), self.lengths[stream])

    def updated(self, fields: Mapping[str, np.ndarray], **lengths: np.ndarray) -> "Examples":
        """A copy with these fields added or replaced. Keywords give the lengths of new streams."""
        narrowed = {name: _to_32_bits(name, values) for name, values in fields.items()}
        examples = replace(self, fields=self.fields | narrowed, lengths=self.lengths | lengths)
        examples.check_lengths(fields)
        return examples

    def with_label_positions(
        self, chosen: np.ndarray, labels: np.ndarray, stream: str = "tokens"
    ) -> "Examples":
        """Adds the positions where `chosen` is true, and their labels. Both arrays run along `stream`."""
        counts = np.bincount(self.owners(stream)[chosen], minlength=len(self))
        fields = {"picks/positions": self.positions(stream)[chosen], "picks/labels": labels[chosen]}
        return self.updated(fields, picks=counts)

    def one_by_one(self) -> Iterator[dict[str, np.ndarray]]:
        columns: dict[str, Sequence[np.ndarray] | np.ndarray] = {
            name: values
            if stream_of(name) == "examples"
            else np.split(values, np.cumsum(self.lengths[stream_of(name)])[:-1])
            for name, values in self.fields.items()
        }
        for index in range(len(self)):
            yield {name: column[index] for name, column in columns.items()}
