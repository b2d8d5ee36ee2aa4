"""The activation kernel's call and gradient."""

from typing import Any

import tensorflow as tf

from trainer.kernels import ACTIVATION
from trainer.kernels.dropout.call import Dropout, key_operands, rate_constants
from trainer.kernels.launch import Launch, Launcher, known_shape, like, power_of_two_from, tiles

# The kernel's name for each activation that it has.
FUNCTIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_LARGEST_TILE = 1024  # 16 bytes for each thread of four warps
_MOST_PROGRAMS = 512  # in the backward pass, for each tile of columns
_LEAST_ROWS = 4  # for each of those programs


def activate(
    launcher: Launcher,
    products: tf.Tensor,
    bias: tf.Tensor | None,
    activation: str,
    gated: bool,
    dropout: Dropout | None,
    dtype: str,
) -> tf.Tensor:
    """If `gated`, each row of `products` holds the gate projection followed by the up projection."""
    count, stride = known_shape(ACTIVATION, products)
    width = stride // 2 if gated else stride
    tile = min(_LARGEST_TILE, power_of_two_from(width))
    constants = rate_constants(dropout) | {
        "width": width,
        "function": FUNCTIONS[activation],
        "gated": gated,
        "tile": tile,
    }

    @tf.custom_gradient
    def run(products: tf.Tensor, bias: tf.Tensor | None = None) -> Any:
        inputs = {"products": products, "bias": bias} | key_operands(dropout)
        results: dict[str, tf.TensorSpec | None] = {"results": tf.TensorSpec([count, width], dtype)}
        grid = (count, tiles(width, tile))
        found = launcher(Launch(ACTIVATION, "forward", inputs, results, constants, grid))

        def backward(d_results: tf.Tensor) -> list[tf.Tensor]:
            programs = min(_MOST_PROGRAMS, tiles(count, _LEAST_ROWS))
            operands = {"count": tf.constant([count]), **inputs, "d_results": tf.convert_to_tensor(d_results)}
            results = {
                "d_products": like(products),
                "partial_sums": None if bias is None else tf.TensorSpec([programs, stride]),
            }
            grid = (programs, tiles(width, tile))
            gradients = launcher(Launch(ACTIVATION, "backward", operands, results, constants, grid))
            if bias is None:
                return [gradients["d_products"]]
            return [gradients["d_products"], tf.reduce_sum(gradients["partial_sums"], 0)]

        return found["results"], backward

    return run(products) if bias is None else run(products, tf.convert_to_tensor(bias))
