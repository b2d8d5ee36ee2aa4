"""norm(stream + dropout(branch + its bias)) in one pass. With no branch, the norm of the stream alone.

A norm with no `shift` is an RMS norm. A pre-norm model also keeps the sum, which is its next stream.
"""

import triton
import triton.language as tl

from trainer.kernels.dropout.triton import dropped


@triton.jit
def load_row(values: tl.tensor, cells: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(values + cells, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def with_dropout(
    values: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    threshold: tl.constexpr,
    gain: tl.constexpr,
) -> tl.tensor:
    if row_keys is not None:
        column_key = tl.load(column_keys + columns, mask=inside, other=1)
        values = dropped(values * gain, tl.load(row_keys + row), column_key, threshold)
    return values


@triton.jit
def row_sum(
    stream: tl.tensor,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    threshold: tl.constexpr,
    gain: tl.constexpr,
) -> tl.tensor:
    inside = columns < width
    total = load_row(stream, row * width + columns, inside)
    if branch is not None:
        added = load_row(branch, row * width + columns, inside)
        if branch_bias is not None:
            added += load_row(branch_bias, columns, inside)
        total += with_dropout(added, row_keys, column_keys, row, columns, inside, threshold, gain)
    return total


@triton.jit
def standardised(
    total: tl.tensor, inside: tl.tensor, width: tl.constexpr, epsilon: tl.constexpr, centred: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row scaled to unit variance, and the reciprocal standard deviation."""
    if centred:
        total = tl.where(inside, total - tl.sum(total) / width, 0.0)
    factor = tl.rsqrt(tl.sum(total * total) / width + epsilon)
    return total * factor, factor


@triton.jit
def forward(
    stream: tl.tensor,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    normed: tl.tensor,
    totals: tl.tensor,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    epsilon: tl.constexpr,
    centred: tl.constexpr,
    threshold: tl.constexpr,
    gain: tl.constexpr,
) -> None:
    """Each program handles one row."""
    row = tl.program_id(0)
    columns = tl.arange(0, padded_width)
    inside = columns < width
    total = row_sum(stream, branch, branch_bias, row_keys, column_keys, row, columns, width, threshold, gain)
    if totals is not None:
        tl.store(totals + row * width + columns, total, mask=inside)
    unit, _ = standardised(total, inside, width, epsilon, centred)
    result = unit * load_row(weight, columns, inside)
    if centred:
        result += load_row(shift, columns, inside)
    tl.store(normed + row * width + columns, result, mask=inside)


@triton.jit
def backward(
    count: tl.tensor,
    stream: tl.tensor,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    weight: tl.tensor,
    d_normed: tl.tensor,
    d_totals: tl.tensor,
    d_stream: tl.tensor,
    d_branch: tl.tensor,
    partial_sums: tl.tensor,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    epsilon: tl.constexpr,
    centred: tl.constexpr,
    threshold: tl.constexpr,
    gain: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """Each program handles many rows. If the forward pass kept the sum, that is `stream`, with no branch.

    `partial_sums` is [programs, 3, width]: each one's part of the gradients of weight, shift and bias.
    """
    columns = tl.arange(0, padded_width)
    inside = columns < width
    weights = load_row(weight, columns, inside)
    d_weight = tl.zeros([padded_width], tl.float32)
    d_shift = tl.zeros([padded_width], tl.float32)
    d_bias = tl.zeros([padded_width], tl.float32)
    for row in tl.range(tl.program_id(0), tl.load(count), tl.num_programs(0), num_stages=stages):
        cells = row * width + columns
        total = row_sum(
            stream, branch, branch_bias, row_keys, column_keys, row, columns, width, threshold, gain
        )
        unit, factor = standardised(total, inside, width, epsilon, centred)
        d_result = load_row(d_normed, cells, inside)
        d_weight += d_result * unit
        d_shift += d_result

        d_unit = d_result * weights
        d_total = d_unit - unit * (tl.sum(d_unit * unit) / width)
        if centred:
            d_total -= tl.sum(d_unit) / width
        d_total *= factor
        if d_totals is not None:
            d_total += load_row(d_totals, cells, inside)
        tl.store(d_stream + cells, d_total, mask=inside)
        if d_branch is not None:
            d_added = with_dropout(d_total, row_keys, column_keys, row, columns, inside, threshold, gain)
            tl.store(d_branch + cells, d_added, mask=inside)
            d_bias += d_added

    own_sums = partial_sums + tl.program_id(0) * 3 * width + columns
    tl.store(own_sums, d_weight, mask=inside)
    tl.store(own_sums + width, d_shift, mask=inside)
    tl.store(own_sums + 2 * width, d_bias, mask=inside)
