"""Fused cross-entropy with an online softmax. Each program handles one row. A label of -1 marks padding.

Rows are `width` long, of which the first `vocabulary` columns are real.
"""

import triton
import triton.language as tl


@triton.jit
def load_logits(
    row_logits: tl.tensor, bias: tl.tensor, columns: tl.tensor, width: tl.constexpr, vocabulary: tl.constexpr
) -> tl.tensor:
    # Masking by the padded width, a round number, keeps the loads wide.
    values = tl.load(row_logits + columns, mask=columns < width, other=0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < width, other=0.0)
    return tl.where(columns < vocabulary, values, float("-inf"))


@triton.jit
def score(
    logits: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    factor: tl.tensor,
    losses: tl.tensor,
    likeliest: tl.tensor,
    d_logits: tl.tensor,
    width: tl.constexpr,
    vocabulary: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Writes the loss and, if their pointers are given, the argmax and the gradient times `factor`."""
    row = tl.program_id(0)
    row_logits = logits + row * width
    label = tl.load(labels + row)
    is_real = label >= 0

    peak = -1e30
    total = 0.0
    best = 0
    for start in range(0, width, tile):
        values = load_logits(row_logits, bias, start + tl.arange(0, tile), width, vocabulary)
        new_peak = tl.maximum(peak, tl.max(values))
        if likeliest is not None:
            best = tl.where(new_peak > peak, start + tl.argmax(values, 0), best)
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak))
        peak = new_peak
    log_sum = peak + tl.log(total)

    wanted = load_logits(row_logits, bias, tl.maximum(label, 0), width, vocabulary)
    tl.store(losses + row, tl.where(is_real, log_sum - wanted, 0.0))
    if likeliest is not None:
        tl.store(likeliest + row, best)
    if d_logits is not None:
        row_factor = tl.where(is_real, tl.load(factor), 0.0)
        for start in range(0, width, tile):
            columns = start + tl.arange(0, tile)
            shares = tl.exp(load_logits(row_logits, bias, columns, width, vocabulary) - log_sum)
            gradient = tl.where(columns == label, shares - 1, shares) * row_factor
            tl.store(d_logits + row * width + columns, gradient, mask=columns < width)
