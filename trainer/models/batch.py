"""One micro-batch on a device, as a task and its model get it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

LONG_ROWS = "layout/long_rows"


class GenerationSlots(NamedTuple):
    """How much of a micro-batch is generated at once. Its other rows wait for a sequence to end."""

    sequences: int  # in the KV cache
    prompts: int  # in one prefill


@dataclass(frozen=True)
class _Field:
    key: str

    def __get__(self, batch: "Batch | None", owner: Any = None) -> tf.Tensor:
        return self if batch is None else batch[self.key]


class Batch(dict[str, tf.Tensor]):
    """Tensors by field name, the task's own included. Those that the engine provides are attributes too.

    Several examples may be packed into one row. A flat index counts along all rows, end to end.
    """

    # These are [rows, length].
    input_ids = _Field("tokens/ids")
    position_ids = _Field("tokens/positions")  # Each example counts from 0.
    segment_ids = _Field("tokens/examples")  # The example's number in its file, or -1 for padding.
    example_indices = _Field("tokens/slots")  # The example's index in the fields below, or -1 for padding.

    # These have an entry for each example, and are padded to a fixed count.
    example_mask = _Field("examples/real")  # 1.0, or 0.0 for padding.
    example_ids = _Field("examples/index")  # The example's number in its file, or -1 for padding.
    first_token_indices = _Field("examples/first")  # Flat.
    last_token_indices = _Field("examples/last")  # Flat.

    # These have an entry for each position that gets logits over the vocabulary.
    label_indices = _Field("picks/cells")  # Flat.
    label_ids = _Field("picks/labels")  # The token to predict, or -1 for padding.

    generation_slots: GenerationSlots | None = None  # None takes all rows at once.

    @property
    def has_label_positions(self) -> bool:
        return Batch.label_indices.key in self

    @property
    def has_long_rows(self) -> bool:
        """Tells a graph that serves many lengths whether it is the one for long rows."""
        return LONG_ROWS in self

    def loss_weight(self, term: str) -> tf.Tensor | None:
        """What a training step multiplies that term's sum by. None if the step has no such term."""
        return self.get(f"factors/{term}")

    def with_loss_weights(self, weights: dict[str, tf.Tensor]) -> "Batch":
        return Batch(self | {f"factors/{term}": weight for term, weight in weights.items()})

    def replace(self, **attributes: tf.Tensor) -> "Batch":
        return Batch(self | {getattr(Batch, name).key: value for name, value in attributes.items()})
