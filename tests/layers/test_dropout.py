"""The dropout hash: its keep rate, and independence along every counter."""

import numpy as np
import pytest
import tensorflow as tf

from trainer.data.batching.order import hashed
from trainer.layers.attention.plain import attention_mask
from trainer.layers.dropout import DropoutRng

POSITIONS, FEATURES = 256, 512
LIMIT = 4.5  # standard errors


def noise(step=1, example=0, site="a", seed=0):
    key = tf.constant(int(hashed(seed, step)[0] >> np.uint64(33)))
    return DropoutRng(key).over(tf.fill([POSITIONS], example), tf.range(POSITIONS)).at(site)


def kept(rate=0.5, **counters):
    return noise(**counters).drop(tf.ones([POSITIONS, FEATURES]), rate).numpy() > 0


def assert_independent(first, second):
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < LIMIT / np.sqrt(first.size)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_keep_rate_and_scale(rate):
    dropped = noise().drop(tf.ones([POSITIONS, FEATURES]), rate).numpy()
    assert np.unique(dropped) == pytest.approx([0, 1 / (1 - rate)])
    mask, variance = dropped > 0, rate * (1 - rate)
    assert abs(mask.mean() - (1 - rate)) < LIMIT * np.sqrt(variance / mask.size)
    for axis in (0, 1):  # each row and column varies as a binomial does
        assert mask.mean(axis).var() * mask.shape[axis] == pytest.approx(variance, rel=0.3)


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("counter", ["step", "example", "site", "seed"])
def test_masks_are_independent_between(counter, rate):
    masks = [kept(rate, **{counter: value}) for value in range(1, 6)]
    for index, mask in enumerate(masks):
        for other in masks[:index]:
            assert_independent(mask, other)


def test_positions_and_features_are_independent_in_pairs_and_rectangles():
    mask = kept()
    for shift in (1, 2, 64):
        assert_independent(mask[shift:], mask[:-shift])
        assert_independent(mask[:, shift:], mask[:, :-shift])
        assert_independent(
            mask[shift:, shift:] ^ mask[:-shift, shift:], mask[shift:, :-shift] ^ mask[:-shift, :-shift]
        )
    between_rows = np.corrcoef(mask)[np.triu_indices(POSITIONS, 1)]
    assert between_rows.std() == pytest.approx(FEATURES**-0.5, rel=0.05)


def test_attention_masks_are_independent_between_heads_and_not_symmetric():
    dropout = noise().attention_dropout(3, tf.range(POSITIONS)[None], 0.1)
    (mask,) = attention_mask(dropout, rows=1).numpy()
    assert abs(mask.mean() - 0.9) < LIMIT * np.sqrt(0.09 / mask.size)
    assert_independent(mask[0], mask[1])
    assert_independent(mask[1], mask[2])
    above = np.triu_indices(POSITIONS, 1)
    assert_independent(mask[0][above], mask[0].T[above])


def test_a_draw_follows_its_example_wherever_it_lies():
    def draw(examples, positions):
        return (
            DropoutRng(tf.constant(7))
            .over(tf.constant(examples), tf.constant(positions))
            .drop(tf.ones([3, 64]), 0.5)
        )

    np.testing.assert_array_equal(draw([4, 4, 9], [0, 1, 0])[:2], draw([2, 4, 4], [0, 0, 1])[1:])
