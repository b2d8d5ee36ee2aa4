"""Calls the fused cross-entropy kernel, which computes the gradient in the same pass as the loss."""

from dataclasses import dataclass

import tensorflow as tf

from trainer.kernels import LOSS
from trainer.kernels.launch import Launch, Launcher, known_shape, like, power_of_two_from

_LARGEST_TILE = 8192
_VALUES_A_WARP = 512


@dataclass(frozen=True)
class Scored:
    """The losses, with the logits' gradient in training or their argmax in evaluation."""

    losses: tf.Tensor
    likeliest: tf.Tensor | None = None
    d_logits: tf.Tensor | None = None


def cross_entropy(
    launcher: Launcher,
    logits: tf.Tensor,
    bias: tf.Tensor | None,
    vocabulary: int,
    labels: tf.Tensor,
    factor: tf.Tensor | None,
) -> Scored:
    """Columns from `vocabulary` on are padding. With a `factor`, the gradient is multiplied by it."""
    count, width = known_shape(LOSS, logits)
    training = factor is not None
    operands = {
        "logits": logits,
        "bias": bias,
        "labels": labels,
        "factor": tf.reshape(factor, [1]) if training else None,
    }
    results = {
        "losses": tf.TensorSpec([count]),
        "likeliest": None if training else tf.TensorSpec([count], tf.int32),
        "d_logits": like(logits) if training else None,
    }
    tile = min(_LARGEST_TILE, power_of_two_from(width))
    constants = {"width": width, "vocabulary": vocabulary, "tile": tile}
    warps = max(1, tile // _VALUES_A_WARP)
    return Scored(**launcher(Launch(LOSS, "score", operands, results, constants, (count, 1), warps)))
