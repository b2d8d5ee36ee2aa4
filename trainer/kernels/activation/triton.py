"""Fused dropout(function(products + bias)). If gated (SwiGLU), a row's second half multiplies the result."""

import triton
import triton.language as tl

from trainer.kernels.dropout.triton import dropped


@triton.jit
def value_and_slope(x: tl.tensor, function: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the activation and its derivative. Each activation is x times a gate between 0 and 1."""
    if function == "relu":
        share = tl.where(x > 0, 1.0, 0.0)
        share_slope = 0.0
    elif function == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        share_slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif function == "gelu_tanh":
        share = tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
        share_slope = share * (1 - share) * (1.5957691216 + 3 * 0.0713548163 * x * x)
    else:
        tl.static_assert(function == "silu")
        share = tl.sigmoid(x)
        share_slope = share * (1 - share)
    return x * share, share + x * share_slope


@triton.jit
def load_biased(
    products: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    stride: tl.constexpr,
) -> tl.tensor:
    values = tl.load(products + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, mask=inside, other=0.0)
    return values


@triton.jit
def forward(
    products: tl.tensor,
    bias: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    results: tl.tensor,
    width: tl.constexpr,
    function: tl.constexpr,
    gated: tl.constexpr,
    threshold: tl.constexpr,
    gain: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Each program handles one tile of columns in one row."""
    stride: tl.constexpr = 2 * width if gated else width
    row = tl.program_id(0)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < width
    result, _ = value_and_slope(load_biased(products, bias, row, columns, inside, stride), function)
    if gated:
        result *= load_biased(products, bias, row, width + columns, inside, stride)
    if row_keys is not None:
        column_key = tl.load(column_keys + columns, mask=inside, other=1)
        result = dropped(result * gain, tl.load(row_keys + row), column_key, threshold)
    tl.store(results + row * width + columns, result, mask=inside)


@triton.jit
def backward(
    count: tl.tensor,
    products: tl.tensor,
    bias: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    d_results: tl.tensor,
    d_products: tl.tensor,
    partial_sums: tl.tensor,
    width: tl.constexpr,
    function: tl.constexpr,
    gated: tl.constexpr,
    threshold: tl.constexpr,
    gain: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Each program handles one tile of columns in many rows, and writes its part of the bias's gradient."""
    stride: tl.constexpr = 2 * width if gated else width
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < width
    d_bias = tl.zeros([tile], tl.float32)
    d_second_bias = tl.zeros([tile], tl.float32)
    if row_keys is not None:
        column_key = tl.load(column_keys + columns, mask=inside, other=1)
    for row in tl.range(tl.program_id(0), tl.load(count), tl.num_programs(0), num_stages=3):
        value, slope = value_and_slope(load_biased(products, bias, row, columns, inside, stride), function)
        d_value = tl.load(d_results + row * width + columns, mask=inside, other=0.0).to(tl.float32)
        if row_keys is not None:
            d_value = dropped(d_value * gain, tl.load(row_keys + row), column_key, threshold)
        if gated:
            d_second = d_value * value
            tl.store(d_products + row * stride + width + columns, d_second, mask=inside)
            d_second_bias += d_second
            d_value *= load_biased(products, bias, row, width + columns, inside, stride)
        d_first = d_value * slope
        tl.store(d_products + row * stride + columns, d_first, mask=inside)
        d_bias += d_first

    if bias is not None:
        own_sums = partial_sums + tl.program_id(0) * stride + columns
        tl.store(own_sums, d_bias, mask=inside)
        if gated:
            tl.store(own_sums + width, d_second_bias, mask=inside)
