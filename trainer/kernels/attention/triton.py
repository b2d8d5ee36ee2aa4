"""Flash attention (FlashAttention-2) with GQA and dropout, where each query attends to one range of keys.

Queries, keys and values are each [tokens, heads x head_dim], packed side by side in `queries`. For cross-
attention, keys and values are in `keys_values` instead. Intervals are [2, tokens]: start and end. A program
owns one tile of queries or keys, and loops over tiles of their partners on the other side.
"""

import triton
import triton.language as tl

from trainer.kernels.dropout.triton import dropped

# Powers of two are what the card computes natively, so scores are kept in that base.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def head_cells(
    tokens: tl.tensor, count: tl.tensor, stride: tl.constexpr, depth: tl.constexpr, padded_depth: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of one head's features for these tokens, and a mask of those in bounds."""
    features = tl.arange(0, padded_depth)[None, :]
    exists = tokens[:, None] < count
    if depth < padded_depth:
        exists = exists & (features < depth)
    return tokens[:, None] * stride + features, exists


@triton.jit
def load_head(
    head: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    stride: tl.constexpr,
    depth: tl.constexpr,
    padded_depth: tl.constexpr,
) -> tl.tensor:
    cells, exists = head_cells(tokens, count, stride, depth, padded_depth)
    return tl.load(head + cells, mask=exists, other=0.0)


@triton.jit
def store_head(
    head: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    stride: tl.constexpr,
    depth: tl.constexpr,
    padded_depth: tl.constexpr,
) -> None:
    cells, exists = head_cells(tokens, count, stride, depth, padded_depth)
    tl.store(head + cells, values, mask=exists)


@triton.jit
def load_counts(counts: tl.tensor, alignment: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The numbers of queries and keys. Knowing what divides them lets the compiler widen its loads."""
    return tl.multiple_of(tl.load(counts), alignment), tl.multiple_of(tl.load(counts + 1), alignment)


@triton.jit
def load_intervals(
    intervals: tl.tensor, tokens: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each token's first partner and number of partners, then the aligned range that covers them all."""
    first = tl.load(intervals + tokens, mask=tokens < count, other=0)
    end = tl.load(intervals + count + tokens, mask=tokens < count, other=0)
    lowest = tl.min(tl.where(end > first, first, 2**30))
    return first, (end - first).to(tl.uint32), lowest // 16 * 16, tl.max(end)


@triton.jit
def within(partners: tl.tensor, first: tl.tensor, length: tl.tensor) -> tl.tensor:
    # Unsigned, a partner before the first wraps round to a large number: one comparison tests both ends.
    return (partners[None, :] - first[:, None]).to(tl.uint32) < length[:, None]


@triton.jit
def forward(
    queries: tl.tensor,
    keys_values: tl.tensor,
    counts: tl.tensor,
    keys_seen: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    mixed: tl.tensor,
    log_sums: tl.tensor,
    heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    depth: tl.constexpr,
    padded_depth: tl.constexpr,
    query_stride: tl.constexpr,
    key_stride: tl.constexpr,
    alignment: tl.constexpr,
    scale: tl.constexpr,
    threshold: tl.constexpr,
    gain: tl.constexpr,
    own_tile: tl.constexpr,
    partner_tile: tl.constexpr,
) -> None:
    """Each program computes one head's output for one tile of queries, with an online softmax."""
    query_count, key_count = load_counts(counts, alignment)
    head = tl.program_id(1)
    own = tl.program_id(0) * own_tile + tl.arange(0, own_tile)
    if keys_values is None:
        keys_values = queries + heads * depth
    keys = keys_values + head // (heads // num_kv_heads) * depth
    values = keys + num_kv_heads * depth

    query = load_head(queries + head * depth, own, query_count, query_stride, depth, padded_depth)
    first, length, lowest, highest = load_intervals(keys_seen, own, query_count)
    if row_keys is not None:
        own_keys = tl.load(row_keys + head * query_count + own, mask=own < query_count, other=1)

    peak = tl.full([own_tile], -1e30, tl.float32)
    total = tl.zeros([own_tile], tl.float32)
    mix = tl.zeros([own_tile, padded_depth], tl.float32)
    for start in range(lowest, highest, partner_tile):
        partners = tl.multiple_of(start, 16) + tl.arange(0, partner_tile)
        key = load_head(keys, partners, key_count, key_stride, depth, padded_depth)
        scores = tl.dot(query, tl.trans(key)) * (scale * LOG2_E)
        scores = tl.where(within(partners, first, length), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * shrink + tl.sum(weights, 1)
        if row_keys is not None:
            partner_keys = tl.load(column_keys + partners, mask=partners < key_count, other=1)
            weights = dropped(weights, own_keys[:, None], partner_keys[None, :], threshold)
        value = load_head(values, partners, key_count, key_stride, depth, padded_depth)
        mix = tl.dot(weights.to(value.dtype), value, mix * shrink[:, None])

    # A fully masked query outputs zeros. Its infinite logsumexp zeroes its weights in the backward pass.
    sees = length > 0
    total = tl.where(sees, total, 1.0)
    mix *= (gain / total)[:, None]
    store_head(mixed + head * depth, mix, own, query_count, heads * depth, depth, padded_depth)
    log_sum = tl.where(sees, peak + tl.log2(total), float("inf"))
    tl.store(log_sums + head * query_count + own, log_sum, mask=own < query_count)


@triton.jit
def backward(
    queries: tl.tensor,
    keys_values: tl.tensor,
    counts: tl.tensor,
    keys_seen: tl.tensor,
    queries_seeing: tl.tensor,
    row_keys: tl.tensor,
    column_keys: tl.tensor,
    log_sums: tl.tensor,
    mean_pulls: tl.tensor,
    d_mixed: tl.tensor,
    d_queries: tl.tensor,
    d_keys_values: tl.tensor,
    heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    depth: tl.constexpr,
    padded_depth: tl.constexpr,
    query_stride: tl.constexpr,
    key_stride: tl.constexpr,
    alignment: tl.constexpr,
    scale: tl.constexpr,
    threshold: tl.constexpr,
    gain: tl.constexpr,
    own_tile: tl.constexpr,
    partner_tile: tl.constexpr,
) -> None:
    """Each gradient has one program that owns it, so there are no atomics and results repeat bit for bit.

    The grid's first `num_kv_heads` rows own tiles of keys and values, and the rest own tiles of queries.
    In the paper's terms, `pulls` is dP and `mean_pulls` is D = rowsum(dO * O).
    """
    query_count, key_count = load_counts(counts, alignment)
    own = tl.program_id(0) * own_tile + tl.arange(0, own_tile)
    group_size: tl.constexpr = heads // num_kv_heads
    mixed_stride: tl.constexpr = heads * depth
    if keys_values is None:
        keys_values = queries + heads * depth
        d_keys_values = d_queries + heads * depth

    if tl.program_id(1) < num_kv_heads:
        key_at = tl.program_id(1) * depth
        value_at = key_at + num_kv_heads * depth
        own_key = load_head(keys_values + key_at, own, key_count, key_stride, depth, padded_depth)
        own_value = load_head(keys_values + value_at, own, key_count, key_stride, depth, padded_depth)
        first, length, lowest, highest = load_intervals(queries_seeing, own, key_count)
        if row_keys is not None:
            own_keys = tl.load(column_keys + own, mask=own < key_count, other=1)[:, None]

        d_key = tl.zeros([own_tile, padded_depth], tl.float32)
        d_value = tl.zeros([own_tile, padded_depth], tl.float32)
        for member in range(group_size):
            asker = tl.program_id(1) * group_size + member
            asker_at = asker * depth
            for start in range(lowest, highest, partner_tile):
                partners = tl.multiple_of(start, 16) + tl.arange(0, partner_tile)
                exists = partners < query_count
                places = asker * query_count + partners
                query = load_head(
                    queries + asker_at, partners, query_count, query_stride, depth, padded_depth
                )
                d_mix = load_head(
                    d_mixed + asker_at, partners, query_count, mixed_stride, depth, padded_depth
                )
                log_sum = tl.load(log_sums + places, mask=exists, other=0.0)[None, :]
                mean_pull = tl.load(mean_pulls + places, mask=exists, other=0.0)[None, :]

                weights = tl.exp2(tl.dot(own_key, tl.trans(query)) * (scale * LOG2_E) - log_sum)
                weights = tl.where(within(partners, first, length), weights, 0.0)
                pulls = tl.dot(own_value, tl.trans(d_mix))
                kept_weights = weights
                if row_keys is not None:
                    partner_keys = tl.load(row_keys + places, mask=exists, other=1)[None, :]
                    kept_weights = dropped(weights, own_keys, partner_keys, threshold)
                    pulls = dropped(pulls * gain, own_keys, partner_keys, threshold)
                d_value = tl.dot(kept_weights.to(d_mix.dtype), d_mix, d_value)
                d_key = tl.dot((weights * (pulls - mean_pull)).to(query.dtype), query, d_key)
        store_head(d_keys_values + key_at, d_key * scale, own, key_count, key_stride, depth, padded_depth)
        store_head(d_keys_values + value_at, d_value * gain, own, key_count, key_stride, depth, padded_depth)
    else:
        head = tl.program_id(1) - num_kv_heads
        keys = keys_values + head // group_size * depth
        values = keys + num_kv_heads * depth
        own_exists = own < query_count
        own_places = head * query_count + own
        own_query = load_head(queries + head * depth, own, query_count, query_stride, depth, padded_depth)
        own_d_mix = load_head(d_mixed + head * depth, own, query_count, mixed_stride, depth, padded_depth)
        own_log_sum = tl.load(log_sums + own_places, mask=own_exists, other=0.0)[:, None]
        own_mean_pull = tl.load(mean_pulls + own_places, mask=own_exists, other=0.0)[:, None]
        first, length, lowest, highest = load_intervals(keys_seen, own, query_count)
        if row_keys is not None:
            own_keys = tl.load(row_keys + own_places, mask=own_exists, other=1)[:, None]

        d_query = tl.zeros([own_tile, padded_depth], tl.float32)
        for start in range(lowest, highest, partner_tile):
            partners = tl.multiple_of(start, 16) + tl.arange(0, partner_tile)
            key = load_head(keys, partners, key_count, key_stride, depth, padded_depth)
            value = load_head(values, partners, key_count, key_stride, depth, padded_depth)

            weights = tl.exp2(tl.dot(own_query, tl.trans(key)) * (scale * LOG2_E) - own_log_sum)
            weights = tl.where(within(partners, first, length), weights, 0.0)
            pulls = tl.dot(own_d_mix, tl.trans(value))
            if row_keys is not None:
                partner_keys = tl.load(column_keys + partners, mask=partners < key_count, other=1)[None, :]
                pulls = dropped(pulls * gain, own_keys, partner_keys, threshold)
            d_query = tl.dot((weights * (pulls - own_mean_pull)).to(key.dtype), key, d_query)
        store_head(
            d_queries + head * depth, d_query * scale, own, query_count, query_stride, depth, padded_depth
        )
