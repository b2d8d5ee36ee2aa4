"""The flash attention kernel's call and gradient."""

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from trainer.kernels import ATTENTION
from trainer.kernels.dropout.call import Dropout, key_operands, rate_constants
from trainer.kernels.launch import Launch, Launcher, known_shape, like, power_of_two_from, tiles

LARGEST_DEPTH = 256
_LEAST_DEPTH = 16  # the smallest that the tensor cores multiply
# These tile sizes are the fastest on an H100 with head_dim 64.
_OWN_TILE = 64
_PARTNER_TILE = 32
# With the usual tile, the backward pass of the largest heads needs 112 KiB of shared memory.
_SMALL_PARTNER_TILE = 16


@dataclass(frozen=True)
class Intervals:
    """The mask as a range for each token: [2, tokens] start and end indices into the flattened rows.

    A key's range may include queries that do not attend to it, if those queries' own ranges are empty.
    """

    keys_seen: tf.Tensor
    queries_seeing: tf.Tensor


@dataclass(frozen=True)
class Heads:
    count: int
    key_count: int
    depth: int
    scale: float


def attend(
    launcher: Launcher,
    projections: list[tf.Tensor],
    heads: Heads,
    intervals: Intervals,
    dropout: Dropout | None,
) -> tf.Tensor:
    """Returns the [tokens, heads x head_dim] attention output.

    `projections` is one packed QKV array of [tokens, features]. For cross-attention it is two: the
    queries, and the packed keys and values. Dropout's row keys are [heads, tokens].
    """
    query_count = known_shape(ATTENTION, projections[0])[0]
    key_count = known_shape(ATTENTION, projections[-1])[0]
    padded_depth = max(_LEAST_DEPTH, power_of_two_from(heads.depth))
    constants = rate_constants(dropout) | {
        "heads": heads.count,
        "num_kv_heads": heads.key_count,
        "depth": heads.depth,
        "padded_depth": padded_depth,
        "query_stride": projections[0].shape[1],
        "key_stride": projections[-1].shape[1],
        "alignment": math.gcd(query_count, key_count, 8),
        "scale": heads.scale,
        "own_tile": _OWN_TILE,
        "partner_tile": _PARTNER_TILE,
    }
    # Larger heads have more to hold in registers and in shared memory.
    warps = 4 if padded_depth <= 128 else 8
    stages = {128: 2, 256: 1}.get(padded_depth, 3)
    small_tiles = {"partner_tile": _SMALL_PARTNER_TILE} if padded_depth == LARGEST_DEPTH else {}

    @tf.custom_gradient
    def mix(queries: tf.Tensor, keys_values: tf.Tensor | None = None) -> Any:
        inputs = {
            "queries": queries,
            "keys_values": keys_values,
            "counts": tf.constant([query_count, key_count]),
            "keys_seen": intervals.keys_seen,
        }
        results = {
            "mixed": tf.TensorSpec([query_count, heads.count * heads.depth], queries.dtype),
            "log_sums": tf.TensorSpec([heads.count, query_count]),
        }
        grid = (tiles(query_count, _OWN_TILE), heads.count)
        operands = inputs | key_operands(dropout)
        found = launcher(Launch(ATTENTION, "forward", operands, results, constants, grid, warps, stages))

        def backward(d_mixed: tf.Tensor) -> list[tf.Tensor]:
            d_mixed = tf.convert_to_tensor(d_mixed)
            pulls = tf.cast(d_mixed, tf.float32) * tf.cast(found["mixed"], tf.float32)
            mean_pulls = tf.reduce_sum(tf.reshape(pulls, [query_count, heads.count, heads.depth]), 2)
            operands = {
                **inputs,
                "queries_seeing": intervals.queries_seeing,
                **key_operands(dropout),
                "log_sums": found["log_sums"],
                "mean_pulls": tf.transpose(mean_pulls),
                "d_mixed": d_mixed,
            }
            results = {"d_queries": like(queries), "d_keys_values": like(keys_values)}
            grid = (tiles(max(query_count, key_count), _OWN_TILE), heads.key_count + heads.count)
            launch = Launch(
                ATTENTION, "backward", operands, results, constants, grid, warps, stages, small_tiles
            )
            return list(launcher(launch).values())

        return found["mixed"], backward

    return mix(*projections)
