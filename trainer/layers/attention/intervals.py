"""The mask as the flash attention kernel takes it: a range for each token, worked out from segment ids.

No array here is larger than the tokens. An example's tokens lie side by side in one row, in the order of
their positions, so a distance between positions is a distance along the row.
"""

import tensorflow as tf

from trainer.kernels import ATTENTION
from trainer.kernels.attention.call import Intervals
from trainer.kernels.launch import known_shape
from trainer.layers.attention.masks import Visibility

_Range = tuple[tf.Tensor, tf.Tensor]  # for each token, its first partner's flat index and its last's plus one


def intervals_of(visibility: Visibility, read: tf.Tensor | None = None) -> Intervals:
    """Padding attends to nothing. If `read` is given, only the queries at those flat indices attend."""
    query_ids = visibility.queries.examples
    key_ids = visibility.keys.examples
    if visibility.is_cross:
        keys_seen, queries_seeing = _cross_ranges(query_ids, key_ids)
    else:
        keys_seen, queries_seeing = _self_ranges(visibility)
    attends = tf.reshape(query_ids >= 0, [-1])
    if read is not None:
        attends &= tf.math.unsorted_segment_sum(tf.ones_like(read), read, tf.size(attends)) > 0
        queries_seeing = _narrowed(queries_seeing, attends)
    return Intervals(_stacked(keys_seen, attends), _stacked(queries_seeing, tf.reshape(key_ids >= 0, [-1])))


def _self_ranges(visibility: Visibility) -> tuple[_Range, _Range]:
    runs = tf.reshape(_number_runs(visibility.queries.examples), [-1])
    places = tf.range(tf.size(runs))
    first, end = _ranges_of_groups(runs, runs, tf.size(runs))
    if visibility.max_distance is not None:
        first = tf.maximum(first, places - visibility.max_distance)
        end = tf.minimum(end, places + visibility.max_distance + 1)
    if visibility.causal:
        return (first, places + 1), (places, end)
    return (first, end), (first, end)


def _cross_ranges(query_ids: tf.Tensor, key_ids: tf.Tensor) -> tuple[_Range, _Range]:
    """Sorting both sides' ids together gives an example's queries and keys one group number."""
    ids = tf.concat([query_ids, key_ids], 1)
    rows, width = known_shape(ATTENTION, ids)
    sorted_ids, order = tf.math.top_k(ids, width)
    origins = order + width * tf.range(rows)[:, None]
    groups = tf.math.unsorted_segment_sum(_number_runs(sorted_ids), origins, rows * width)
    sides = tf.split(tf.reshape(groups, ids.shape), [query_ids.shape[1], key_ids.shape[1]], axis=1)
    of_queries, of_keys = (tf.reshape(side, [-1]) for side in sides)
    return (
        _ranges_of_groups(of_keys, of_queries, rows * width),
        _ranges_of_groups(of_queries, of_keys, rows * width),
    )


def _number_runs(ids: tf.Tensor) -> tf.Tensor:
    """Gives each run of equal ids in [rows, length] a number of its own, which is below `ids`' size."""
    rows, length = known_shape(ATTENTION, ids)
    changes = tf.pad(tf.cast(ids[:, 1:] != ids[:, :-1], tf.int32), [[0, 0], [1, 0]])
    return tf.cumsum(changes, axis=1) + length * tf.range(rows)[:, None]


def _ranges_of_groups(groups: tf.Tensor, wanted: tf.Tensor, group_count: tf.Tensor | int) -> _Range:
    """Where in `groups` each of the `wanted` ones lies. An absent group's range ends before it starts."""
    places = tf.range(tf.size(groups))
    first = tf.math.unsorted_segment_min(places, groups, group_count)
    end = tf.math.unsorted_segment_max(places + 1, groups, group_count)
    return tf.gather(first, wanted), tf.gather(end, wanted)


def _narrowed(ranges: _Range, attends: tf.Tensor) -> _Range:
    """Moves each range's ends in to the nearest queries that attend, which saves the backward pass work.

    The queries left between those have an infinite logsumexp, so the kernel gives them no weight.
    """
    count = tf.size(attends)
    flags = tf.cast(attends, tf.int32)
    attending_before = tf.pad(tf.cumsum(flags), [[1, 0]])
    place_of_rank = tf.math.unsorted_segment_sum(flags * tf.range(count), attending_before[:-1], count + 1)
    first, end = (tf.gather(attending_before, tf.clip_by_value(each, 0, count)) for each in ranges)
    last = tf.gather(place_of_rank, tf.maximum(end - 1, 0))
    return tf.gather(place_of_rank, first), tf.where(end > first, last + 1, 0)


def _stacked(ranges: _Range, has_partners: tf.Tensor) -> tf.Tensor:
    """An empty range becomes (0, 0), so that it does not widen the range of its tile."""
    first, end = ranges
    return tf.where(has_partners & (end > first), tf.stack([first, end]), 0)
