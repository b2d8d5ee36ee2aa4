"""The kernel's intervals against the dense rule, on random packings."""

import numpy as np
import pytest
import tensorflow as tf

from trainer.layers.attention.intervals import intervals_of
from trainer.layers.attention.masks import Segments, Visibility, attention_allowed

ROWS, LENGTH, KEY_LENGTH = 3, 13, 17
RULES = {
    "bidirectional": {},
    "causal": {"causal": True},
    "window": {"max_distance": 2},
    "causal window": {"causal": True, "max_distance": 3},
    "cross": {"is_cross": True},
}


def random_rows(rng, width):
    """Examples in any order, with padding anywhere. Rows share ids, and a row may lack any example."""
    examples = np.full((ROWS, width), -1, np.int32)
    positions = np.zeros_like(examples)
    for row in range(ROWS):
        pieces = np.split(np.arange(width), np.sort(rng.integers(0, width + 1, rng.integers(0, 5))))
        for piece, example in zip(pieces, rng.permutation([-1, -1, 0, 1, 7, 2**31 - 1]), strict=False):
            examples[row, piece] = example
            positions[row, piece] = np.arange(len(piece)) * (example >= 0)
    return examples, positions


def ranges_of(visible):
    """From each token's first partner to its last, in flat indices."""
    ranges = []
    for row, tokens in enumerate(visible):
        for partners in tokens:
            places = np.flatnonzero(partners) + row * len(partners)
            ranges.append((places[0], places[-1] + 1) if len(places) else (0, 0))
    return np.transpose(ranges)


@pytest.mark.parametrize("reads_some", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_intervals_equal_the_dense_rule(name, reads_some):
    rule = RULES[name]

    @tf.function(jit_compile=reads_some, autograph=False)
    def both(queries, keys, read):
        queries, keys = Segments(*queries), Segments(*keys)
        found = intervals_of(Visibility(queries, keys, **rule), read if reads_some else None)
        visible = attention_allowed(queries, keys, rule.get("causal", False), rule.get("max_distance"))
        return found.keys_seen, found.queries_seeing, visible

    rng = np.random.default_rng(0)
    for _ in range(50):
        queries = random_rows(rng, LENGTH)
        keys = random_rows(rng, KEY_LENGTH) if name == "cross" else queries
        read = rng.integers(0, ROWS * LENGTH, 9, np.int32)
        keys_seen, queries_seeing, visible = both(queries, keys, read)
        attends = queries[0] >= 0
        if reads_some:
            attends &= np.isin(np.arange(ROWS * LENGTH), read).reshape(ROWS, LENGTH)
        visible = visible.numpy() & attends[:, :, None]
        np.testing.assert_array_equal(keys_seen, ranges_of(visible))
        np.testing.assert_array_equal(keys_seen[1] - keys_seen[0], visible.sum(2).reshape(-1))
        np.testing.assert_array_equal(queries_seeing, ranges_of(visible.transpose(0, 2, 1)))
