"""Sequence packing: puts several examples in a row, and builds padded arrays for each micro-batch."""

import bisect
from dataclasses import dataclass

import numpy as np

from trainer.data.examples import Examples, spans, starts_of, stream_of

ROW_STREAMS = ("tokens", "targets")


def pack(examples: Examples, widths: dict[str, int]) -> np.ndarray:
    """Each example's row, by best-fit decreasing: longest first, into the fullest row that has room."""
    sizes = examples.lengths["tokens"].tolist()
    targets = examples.lengths["targets"].tolist() if "targets" in widths else [0] * len(sizes)
    rows = [0] * len(sizes)
    opened = 0
    free: list[tuple[int, int, int]] = []  # room for tokens, room for targets, row; sorted
    for example in np.argsort(-examples.lengths["tokens"], kind="stable").tolist():
        size = sizes[example]
        target = targets[example]
        at = bisect.bisect_left(free, (size,))
        while at < len(free) and free[at][1] < target:
            at += 1
        if at < len(free):
            room, target_room, row = free.pop(at)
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
    """The dimensions of a step's arrays. A maximum of None means whatever the fullest micro-batch needs."""

    replicas: int
    micro_batches: int
    rows: int
    widths: dict[str, int]
    max_examples: int | None = None
    max_label_positions: int | None = None


def _offsets_within(groups: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Where each item starts when the items of a group lie end to end, in their order."""
    order = np.argsort(groups, kind="stable")
    starts = starts_of(sizes[order])
    ranked = groups[order]
    offsets = np.empty_like(starts)
    offsets[order] = starts - starts[np.searchsorted(ranked, ranked)]
    return offsets


class Placement:
    """Maps every entry of a step's examples to its index in arrays of [replicas, micro-batches, ...]."""

    def __init__(self, examples: Examples, rows: np.ndarray, shape: Shape) -> None:
        self.examples = examples
        self.shape = shape
        turn, replica = np.divmod(rows, shape.replicas)
        micro_batch, row = np.divmod(turn, shape.rows)
        self.used_micro_batches = int(micro_batch.max()) + 1
        # `cells` has each entry's index in its stream's flattened array. `starts` has the index of each
        # example's first token within its micro-batch.
        batch = replica * shape.micro_batches + micro_batch
        self.example_indices = _offsets_within(batch, np.ones_like(rows))
        self.dimensions = {"examples": [shape.max_examples or int(self.example_indices.max()) + 1]}
        self.cells = {"examples": batch * self.dimensions["examples"][0] + self.example_indices}
        self.starts = {}
        for stream, width in shape.widths.items():
            lengths = examples.lengths[stream]
            self.starts[stream] = row * width + _offsets_within(rows, lengths)
            self.dimensions[stream] = [shape.rows, width]
            self.cells[stream] = spans(batch * shape.rows * width + self.starts[stream], lengths)
        if "picks" in examples.lengths:
            counts = examples.lengths["picks"]
            offsets = _offsets_within(batch, counts)
            max_labels = shape.max_label_positions or max(1, int((offsets + counts).max()))
            self.dimensions["picks"] = [max_labels]
            self.cells["picks"] = spans(batch * max_labels + offsets, counts)

    def _scatter(self, name: str, values: np.ndarray, padding: int) -> np.ndarray:
        stream = stream_of(name)
        dimensions = [self.shape.replicas, self.shape.micro_batches, *self.dimensions[stream]]
        dtype = np.float32 if values.dtype.kind == "f" else np.int32
        array = np.full([*dimensions, *values.shape[1:]], padding, dtype)
        array.reshape(-1, *values.shape[1:])[self.cells[stream]] = values
        return array

    def arrays(self) -> dict[str, np.ndarray]:
        """The padded arrays of all fields, with positions and segment ids. docs/extending.md lists them."""
        examples = self.examples
        index = self.examples["examples/index"]
        fields = examples.fields | {
            "examples/first": self.starts["tokens"],
            "examples/last": self.starts["tokens"] + examples.lengths["tokens"] - 1,
            "examples/real": np.ones(len(index), np.float32),
            "tokens/slots": self.example_indices[examples.owners("tokens")],
        }
        for stream in self.shape.widths:
            fields[f"{stream}/positions"] = examples.positions(stream)
            fields[f"{stream}/examples"] = index[examples.owners(stream)]
        if "picks" in examples.lengths:
            starts = self.starts.get("targets", self.starts["tokens"])
            fields["picks/cells"] = starts[examples.owners("picks")] + examples["picks/positions"]
        # These are padded with -1, since 0 is a valid index or label.
        indices = ("tokens/examples", "targets/examples", "tokens/slots", "examples/index", "picks/labels")
        return {
            name: self._scatter(name, values, padding=-1 if name in indices else 0)
            for name, values in fields.items()
        }

    def collect(self, outputs: dict[str, np.ndarray]) -> Examples:
        """The inverse of `arrays`: removes the padding from the device's outputs, and adds them as fields."""
        fields = {}
        for name, values in outputs.items():
            stream = stream_of(name)
            fields[name] = values.reshape(-1, *values.shape[3:])[self.cells[stream]]
        return self.examples.updated(fields)
