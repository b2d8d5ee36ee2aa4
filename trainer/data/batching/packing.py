"""Packs examples into rows, and writes the rows as arrays for each replica and micro-batch."""

import bisect
from dataclasses import dataclass

import numpy as np

from trainer.data.examples import Examples, spans, starts_of, stream_of

ROW_STREAMS = ("tokens", "targets")


def pack(examples: Examples, widths: dict[str, int]) -> np.ndarray:
    """The row of each example: longest first, each into the fullest row that has room in every stream."""
    sizes = examples.lengths["tokens"].tolist()
    targets = examples.lengths["targets"].tolist() if "targets" in widths else [0] * len(sizes)
    rows = [0] * len(sizes)
    opened = 0
    free: list[tuple[int, int, int]] = []  # room for tokens, room for targets, row; sorted
    for example in np.argsort(-examples.lengths["tokens"], kind="stable").tolist():
        size = sizes[example]
        target = targets[example]
        place = bisect.bisect_left(free, (size,))
        while place < len(free) and free[place][1] < target:
            place += 1
        if place < len(free):
            room, target_room, row = free.pop(place)
        else:
            room = widths["tokens"]
            target_room = widths.get("targets", 0)
            row = opened
            opened += 1
        rows[example] = row
        if room > size:
            bisect.insort(free, (room - size, target_room - target, row))
    return np.array(rows)


@dataclass(frozen=True)
class Shape:
    """A step's arrays. Slots of None are as many as the fullest micro-batch needs."""

    replicas: int
    micro_batches: int
    rows: int
    widths: dict[str, int]
    example_slots: int | None = None
    pick_slots: int | None = None


def _offsets_within(groups: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Where each item starts when the items of a group lie end to end, in their order."""
    order = np.argsort(groups, kind="stable")
    starts = starts_of(sizes[order])
    ranked = groups[order]
    offsets = np.empty_like(starts)
    offsets[order] = starts - starts[np.searchsorted(ranked, ranked)]
    return offsets


class Placement:
    """Where every entry of a step lies in arrays of [replicas, micro-batches, ...]."""

    def __init__(self, examples: Examples, rows: np.ndarray, shape: Shape) -> None:
        self.examples = examples
        self.shape = shape
        turn, replica = np.divmod(rows, shape.replicas)
        micro_batch, row = np.divmod(turn, shape.rows)
        self.used_micro_batches = int(micro_batch.max()) + 1
        batch = replica * shape.micro_batches + micro_batch
        self.slots = _offsets_within(batch, np.ones_like(rows))
        self.dimensions = {"examples": [shape.example_slots or int(self.slots.max()) + 1]}
        self.cells = {"examples": batch * self.dimensions["examples"][0] + self.slots}
        self.firsts = {}
        for stream, width in shape.widths.items():
            lengths = examples.lengths[stream]
            self.firsts[stream] = row * width + _offsets_within(rows, lengths)
            self.dimensions[stream] = [shape.rows, width]
            self.cells[stream] = spans(batch * shape.rows * width + self.firsts[stream], lengths)
        if "picks" in examples.lengths:
            counts = examples.lengths["picks"]
            offsets = _offsets_within(batch, counts)
            slots = shape.pick_slots or max(1, int((offsets + counts).max()))
            self.dimensions["picks"] = [slots]
            self.cells["picks"] = spans(batch * slots + offsets, counts)

    def _spread(self, name: str, values: np.ndarray, filler: int = 0) -> np.ndarray:
        stream = stream_of(name)
        dimensions = [self.shape.replicas, self.shape.micro_batches, *self.dimensions[stream]]
        dtype = np.float32 if values.dtype.kind == "f" else np.int32
        array = np.full([*dimensions, *values.shape[1:]], filler, dtype)
        array.reshape(-1, *values.shape[1:])[self.cells[stream]] = values
        return array

    def arrays(self) -> dict[str, np.ndarray]:
        """Every field, and those that say how rows are packed. docs/extending.md lists them."""
        examples = self.examples
        index = self.examples["examples/index"]
        fields = examples.fields | {
            "examples/first": self.firsts["tokens"],
            "examples/last": self.firsts["tokens"] + examples.lengths["tokens"] - 1,
            "examples/real": np.ones(len(index), np.float32),
            "tokens/slots": self.slots[examples.owners("tokens")],
        }
        for stream in self.shape.widths:
            fields[f"{stream}/positions"] = examples.positions(stream)
            fields[f"{stream}/examples"] = index[examples.owners(stream)]
        if "picks" in examples.lengths:
            firsts = self.firsts.get("targets", self.firsts["tokens"])
            fields["picks/cells"] = firsts[examples.owners("picks")] + examples["picks/positions"]
        absent = ("tokens/examples", "targets/examples", "tokens/slots", "examples/index", "picks/labels")
        return {name: self._spread(name, values, -(name in absent)) for name, values in fields.items()}

    def collect(self, outputs: dict[str, np.ndarray]) -> Examples:
        """The examples with the device's outputs, which are laid out like the arrays, as new fields."""
        fields = {}
        for name, values in outputs.items():
            stream = stream_of(name)
            fields[name] = values.reshape(-1, *values.shape[3:])[self.cells[stream]]
        return self.examples.updated(fields)
