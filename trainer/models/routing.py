"""What the routers of a mixture of experts chose in a training pass, and the loss that balances them."""

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf

from trainer.layers.spec import ExpertsSpec

_records: contextvars.ContextVar[tuple[object, list[tf.Tensor]] | None] = contextvars.ContextVar(
    "routing", default=None
)


@contextlib.contextmanager
def record_routing(stack: object) -> Iterator[list[tf.Tensor]]:
    """Each router of this stack meanwhile adds its [2, experts] sums: of choices, and of probabilities."""
    records: list[tf.Tensor] = []
    token = _records.set((stack, records))
    try:
        yield records
    finally:
        _records.reset(token)


def routing_records(stack: object) -> list[tf.Tensor] | None:
    recording = _records.get()
    return recording[1] if recording and recording[0] is stack else None


def balance_loss(step_counts: tf.Tensor, probabilities: tf.Tensor, spec: ExpertsSpec) -> tf.Tensor:
    """Some tokens' part of the Switch Transformer's loss, pooled over layers as in transformers."""
    routed = tf.reduce_sum(step_counts) / spec.per_token
    return spec.count * tf.reduce_sum(step_counts / routed * probabilities / routed)
