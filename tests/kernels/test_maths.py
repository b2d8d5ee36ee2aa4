"""Each kernel against the plain maths, forward and backward, in Triton's interpreter."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import torch

from tests.kernels.interpreter import interpreted
from tests.layers.test_scores import assert_attends_as_pytorch
from trainer.kernels.activation.call import FUNCTIONS
from trainer.kernels.norm.call import Branch, Normalisation
from trainer.layers.attention.masks import Visibility
from trainer.layers.attention.plain import attention_mask
from trainer.layers.dropout import DropoutRng
from trainer.layers.linear import Product
from trainer.layers.operations import PLAIN
from trainer.planning.kernels import trials

PRECISIONS = pytest.mark.parametrize("precision", ["float32", "float16"])


def check(trial, precision):
    operations = interpreted()
    trials.check(trial, operations, precision, xla=False)
    assert operations.launcher.launched


def within(lengths, width, **rule):
    tokens = trials.packed_rows(lengths, width)
    return Visibility(tokens, tokens, **rule)


def across(query_lengths, width, key_lengths, key_width):
    queries = trials.packed_rows(query_lengths, width)
    return Visibility(queries, trials.packed_rows(key_lengths, key_width), is_cross=True)


# Rows of odd length that end inside a tile, examples of one token, padding, and a row that is empty.
PACKED = within([[41, 1, 29], [], [3, 60]], 71)
CAUSAL = dataclasses.replace(PACKED, causal=True)
ATTENTION = {
    "encoder": trials.attention_trial(PACKED, 2, 2, 16, 0.1),
    "causal with grouped heads": trials.attention_trial(CAUSAL, 4, 2, 8, 0.6),
    "sliding window": trials.attention_trial(dataclasses.replace(CAUSAL, max_distance=4), 1, 1, 24, 0.0),
    "few queries": trials.attention_trial(PACKED, 1, 1, 16, 0.1, read=list(range(0, 3 * 71, 9))),
    "to a longer source": trials.attention_trial(
        across([[5, 2], [], [9]], 9, [[30, 37], [], [4]], 67), 2, 1, 16, 0.1
    ),
    "to a shorter source": trials.attention_trial(
        across([[40, 33], [1]], 75, [[2, 3], [1]], 5), 1, 1, 16, 0.0
    ),
}


@PRECISIONS
@pytest.mark.parametrize("form", ATTENTION)
def test_attention(form, precision):
    check(ATTENTION[form], precision)


def test_attention_keeps_large_scores_in_float32():
    assert_attends_as_pytorch(interpreted(), "float16", xla=False)


def test_the_deepest_heads_with_the_tiles_of_a_card_with_little_shared_memory():
    operations = interpreted()
    tiles = []

    def as_on_an_a10(launch):
        constants = {name: launch.variant(86).constants[name] for name in launch.constants}
        tiles.append(constants["partner_tile"])
        return operations.launcher(dataclasses.replace(launch, constants=constants))

    trial = trials.attention_trial(CAUSAL, 2, 1, 256, 0.1)
    trials.check(trial, dataclasses.replace(operations, launcher=as_on_an_a10), "float16", xla=False)
    assert tiles == [32, 16]


@pytest.mark.parametrize("seed", range(4))
def test_attention_on_random_packings(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.integers(1, 100))
    rows = [np.diff(np.unique([0, *rng.integers(1, width + 1, rng.integers(1, 6))])) for _ in range(2)]
    check(trials.attention_trial(within(rows, width, causal=bool(seed % 2)), 1, 1, 16, 0.2), "float32")


def attend(operations, visibility, queries, keys, values, dropout=None):
    return operations.attend(queries, (keys, values), operations.mask(visibility), 0.25, dropout)


def test_attention_equals_pytorchs():
    inputs = np.random.default_rng(0).standard_normal((3, 1, 2, 37, 16), np.float32)
    ours = attend(interpreted(), within([[37]], 37, causal=True), *map(tf.constant, inputs))
    theirs = torch.nn.functional.scaled_dot_product_attention(*torch.tensor(inputs), is_causal=True)
    np.testing.assert_allclose(ours, theirs[0].transpose(0, 1).flatten(1), atol=2e-6)


def test_a_packed_neighbour_changes_no_bit():
    def second_example(first_scale):
        inputs = np.random.default_rng(0).standard_normal((3, 1, 2, 50, 16), np.float32)
        inputs[..., :21, :] *= first_scale
        inputs = [tf.constant(each) for each in inputs]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            mixed = attend(interpreted(), within([[21, 29]], 50), *inputs)
        return [mixed[21:], *(gradient[..., 21:, :] for gradient in tape.gradient(mixed, inputs))]

    for before, after in zip(second_example(1), second_example(-300), strict=True):
        np.testing.assert_array_equal(before, after)


@PRECISIONS
@pytest.mark.parametrize("keeps_sum", [False, True])
@pytest.mark.parametrize(("centred", "rate", "width"), [(True, 0.1, 24), (False, 0.0, 32), (False, 0.3, 7)])
def test_dropout_sum_and_norm(centred, rate, width, keeps_sum, precision):
    check(trials.norm_trial(11, width, rate, centred, keeps_sum), precision)


@PRECISIONS
@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"swish", "gelu_pytorch_tanh"}))
def test_activations(name, precision):
    check(trials.activation_trial(5, 1031, name, 0.0, gated=False, biased=True), precision)
    check(trials.activation_trial(9, 21, name, 0.2, gated=True, biased=name == "gelu"), precision)


@PRECISIONS
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("width", "vocabulary", "biased"), [(59, 59, False), (8320, 8201, True)])
def test_the_loss_over_a_vocabulary(width, vocabulary, biased, training, precision):
    check(trials.loss_trial(5, width, vocabulary, biased, training), precision)


def test_large_values_stay_finite_in_float16():
    values = tf.constant([[-60000, -300, -41, 0, 41, 300, 60000]], tf.float16)
    for name in FUNCTIONS:
        with tf.GradientTape() as tape:
            tape.watch(values)
            result = interpreted().activate([Product(values, None)], name, None, "float16")
        np.testing.assert_array_equal(result, np.maximum(values, 0))
        np.testing.assert_array_equal(np.delete(tape.gradient(result, values), 3), [0, 0, 0, 1, 1, 1])
    norm = Normalisation(tf.ones(16), tf.zeros(16), 1e-12, "float16")
    constant = tf.fill([2, 16], tf.constant(300, tf.float16))
    np.testing.assert_array_equal(interpreted().normalise(constant, norm), 0)


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_dropout_masks_are_the_plain_paths_bit_for_bit(rate):
    """Inputs are chosen so that a result, forward or backward, is zero exactly where it was dropped."""
    noise, ones = DropoutRng(tf.constant(5)).over(tf.range(32)).at("site"), tf.ones([32, 40])
    dropout = noise.dropout(40, rate)
    kept = dropout(ones).numpy() != 0
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(ones)
        inner = interpreted().activate([Product(ones, None)], "relu", dropout, "float32")
        norm = Normalisation(tf.ones(40), None, 1e-5, "float32")
        total = interpreted().add_then_normalise(0 * ones, Branch(ones, None, dropout), norm, True).stream
    for result in (inner, total):
        np.testing.assert_array_equal(result != 0, kept)
        np.testing.assert_array_equal(tape.gradient(result, ones) != 0, kept)

    # Even weights on values that are an identity matrix give the mask itself.
    dropout = noise.attention_dropout(2, tf.range(32)[None], rate)
    (kept,) = attention_mask(dropout, rows=1).numpy()
    zeros, values = tf.zeros([1, 2, 32, 32]), tf.eye(32, batch_shape=[1, 2])
    for operations in (PLAIN, interpreted()):
        with tf.GradientTape() as tape:
            tape.watch(values)
            mixed = attend(operations, within([[32]], 32), zeros, zeros, values, dropout)
        np.testing.assert_array_equal(mixed != 0, np.concatenate(kept, 1))
        (gradient,) = tape.gradient(mixed, values, tf.tile(tf.eye(32), [1, 2]))
        np.testing.assert_array_equal(gradient != 0, kept.transpose(0, 2, 1))
