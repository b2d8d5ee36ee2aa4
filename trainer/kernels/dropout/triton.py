"""The dropout of trainer.kernels.dropout.call.Dropout, inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def dropped(
    values: tl.tensor, row_keys: tl.tensor, column_keys: tl.tensor, threshold: tl.constexpr
) -> tl.tensor:
    """Zeroes the values whose keys' product is below the threshold. The caller applies the gain."""
    return tl.where(row_keys * column_keys >= threshold, values, 0.0)
