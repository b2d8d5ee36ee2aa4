"""The call and gradient of the kernel for dropout, residual sum and norm."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from trainer.kernels import NORM
from trainer.kernels.dropout.call import Dropout, key_operands, rate_constants
from trainer.kernels.launch import Launch, Launcher, known_shape, like, power_of_two_from, tiles

LARGEST_WIDTH = 8192  # a row must fit in one program's registers
_MOST_PROGRAMS = 1024  # in the backward pass: enough to fill a card, with few partial sums to add
_LEAST_ROWS = 4  # for each of those programs


@dataclass(frozen=True)
class Normalisation:
    """A LayerNorm's weight and bias (`shift`). Without a `shift`, it is an RMSNorm."""

    weight: tf.Tensor
    shift: tf.Tensor | None
    epsilon: float
    dtype: str


@dataclass(frozen=True)
class Branch:
    """What is added to the residual stream: dropout(product + bias)."""

    product: tf.Tensor
    bias: tf.Tensor | None = None
    dropout: Dropout | None = None


def add_and_normalise(
    launcher: Launcher, stream: tf.Tensor, branch: Branch | None, norm: Normalisation, keeps_sum: bool
) -> dict[str, tf.Tensor]:
    """Returns `normed`, and with `keeps_sum` also `totals`, the float32 sum before the norm."""
    count, width = known_shape(NORM, stream)
    dropout = branch.dropout if branch else None
    padded_width = power_of_two_from(width)
    constants = rate_constants(dropout) | {
        "width": width,
        "padded_width": padded_width,
        "epsilon": norm.epsilon,
        "centred": norm.shift is not None,
    }
    differentiable = {
        "stream": stream,
        "branch": branch.product if branch else None,
        "branch_bias": branch.bias if branch else None,
        "weight": norm.weight,
        "shift": norm.shift,
    }
    present = {name: tf.convert_to_tensor(each) for name, each in differentiable.items() if each is not None}

    @tf.custom_gradient
    def run(*tensors: tf.Tensor) -> Any:
        given = dict(zip(present, tensors, strict=True))
        summands = {name: given.get(name) for name in ("stream", "branch", "branch_bias")}
        operands = summands | key_operands(dropout) | {"weight": given["weight"], "shift": given.get("shift")}
        results = {
            "normed": tf.TensorSpec([count, width], norm.dtype),
            "totals": tf.TensorSpec([count, width]) if keeps_sum else None,
        }
        # With 32 values a thread, a narrow row is summed within one warp and never waits for another.
        warps = max(1, padded_width // 1024)
        found = launcher(Launch(NORM, "forward", operands, results, constants, (count, 1), warps))

        def backward(d_normed: tf.Tensor, d_totals: tf.Tensor | None = None) -> list[tf.Tensor]:
            programs = min(_MOST_PROGRAMS, tiles(count, _LEAST_ROWS))
            kept_sum = {"stream": found.get("totals"), "branch": None, "branch_bias": None}
            operands = {
                "count": tf.constant([count]),
                **(kept_sum if keeps_sum else summands),
                **key_operands(dropout),
                "weight": given["weight"],
                "d_normed": tf.convert_to_tensor(d_normed),
                "d_totals": None if d_totals is None else tf.convert_to_tensor(d_totals),
            }
            results = {
                "d_stream": like(given["stream"]),
                "d_branch": like(given.get("branch")),
                "partial_sums": tf.TensorSpec([programs, 3, width]),
            }
            # Rows are fetched ahead into shared memory, which has no room for wide ones.
            fetching = constants | {"stages": 3 if padded_width <= 2048 else 1}
            warps = min(16, max(1, padded_width // 256))
            gradients = launcher(Launch(NORM, "backward", operands, results, fetching, (programs, 1), warps))
            sums = tf.unstack(tf.reduce_sum(gradients["partial_sums"], 0))
            gradients |= dict(zip(("d_weight", "d_shift", "d_branch_bias"), sums, strict=True))
            return [gradients[f"d_{name}"] for name in given]

        return list(found.values()), backward

    return dict(zip(("normed", "totals"), run(*present.values()), strict=False))
