"""cuDNN's fused attention, which never stores the scores. XLA custom calls: GPU only, fixed shapes."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

_HIDDEN = -(2.0**15)  # the plain path's value is infinite in float16

# The axis that each product contracts in its two [rows, heads, ., .] operands.
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {
    "bmm1_grad_gemm1": (2, 2),
    "bmm1_grad_gemm2": (3, 2),
    "bmm2_grad_gemm1": (2, 2),
    "bmm2_grad_gemm2": (3, 3),
}


@dataclass(frozen=True)
class Kernel:
    """One of cuDNN's variants, with the tensors that tell it what is visible."""

    mask_type: str
    seed: int
    bias: tuple[tf.Tensor, ...] = ()
    lengths: tuple[tf.Tensor, ...] = ()

    def __call__(
        self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, dropout: float, site: str
    ) -> tf.Tensor:
        """As `attention.attend`. Dropout is cuDNN's own: a seed for the site, and a count of calls."""
        name = f"__cudnn$fmha{'ScaleBias' * bool(self.bias)}Softmax{'Dropout' * bool(dropout)}"
        scores = [*queries.shape[:3], keys.shape[2]]
        settings = {
            "algorithm": {"math_type": "TENSOR_OP_MATH", "is_cudnn_frontend": True},
            "fmha_scale": 1.0,
            "is_flash_attention": True,
            "intermediate_tensor_shape": {
                "element_type": {tf.float16: "F16", tf.bfloat16: "BF16"}[queries.dtype],
                "dimensions": scores,
                "layout": {"minor_to_major": [3, 2, 1, 0]},
                "is_dynamic_dimension": [False] * 4,
            },
            "mask_type": self.mask_type,
            "dropout_rate": dropout,
            "seed": zlib.crc32(f"{self.seed}{site}".encode()) >> 1 if dropout else 0,
            "max_seg_per_batch": 1,
        }

        @tf.custom_gradient
        def attend(*inputs: tf.Tensor) -> Any:
            specs = [tf.TensorSpec(each.shape, each.dtype) for each in inputs]
            operands = [*inputs, *self.bias, *self.lengths]
            mixed, sums = _call(name, operands, [specs[0], tf.TensorSpec(scores[:3])], settings, _FORWARD)

            def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
                operands = [*inputs, sums, upstream, *self.bias, mixed, *self.lengths]
                return _call(f"{name}Backward", operands, specs, settings, _BACKWARD)

            return mixed, backward

        return attend(queries, keys, values)


def _call(
    name: str,
    operands: list[tf.Tensor],
    results: list[tf.TensorSpec],
    settings: dict[str, Any],
    products: dict[str, tuple[int, int]],
) -> list[tf.Tensor]:
    axes = {
        f"{product}_dot_dimension_numbers": {
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": [0, 1],
            "rhs_batch_dimensions": [0, 1],
        }
        for product, (left, right) in products.items()
    }
    workspace = tf.TensorSpec([0], tf.uint8)  # XLA gives it its real size
    config = json.dumps({"cudnn_fmha_backend_config": settings | axes})
    return list(xla.custom_call_v2(name, operands, [*results, workspace], config)[:-1])


@dataclass(frozen=True)
class Fusion:
    """Chooses the cheapest variant for a job's rows."""

    packed: bool
    dtype: str
    seed: int = 0

    def kernel(self, query_examples: tf.Tensor, key_examples: tf.Tensor, causal: bool) -> Kernel:
        """For [rows, length] arrays that say whose each token is. Padding is example -1."""
        mask_type = "CAUSAL" if causal else "NO_MASK"
        if self.packed:
            same = query_examples[:, None, :, None] == key_examples[:, None, None, :]
            return Kernel(mask_type, self.seed, bias=(tf.cast(tf.where(same, 0.0, _HIDDEN), self.dtype),))
        if causal:  # padding comes last, where no real token sees it
            return Kernel(mask_type, self.seed)
        # Padding and filler rows still get an output, which nothing reads, so that none is undefined.
        keys = tf.maximum(tf.reduce_sum(tf.cast(key_examples >= 0, tf.int32), 1), 1)
        return Kernel("PADDING", self.seed, lengths=(tf.fill(tf.shape(keys), query_examples.shape[1]), keys))
