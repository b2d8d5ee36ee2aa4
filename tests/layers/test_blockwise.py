"""Attention in blocks of queries, against the same attention with all scores at once."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tests.support.attention_blocks import use_small_blocks
from trainer.layers.attention.masks import Visibility
from trainer.layers.dropout import DropoutRng
from trainer.layers.operations import PLAIN
from trainer.planning.kernels.trials import TOLERANCE, packed_rows
from trainer.tracing.backward_graph import ForwardAndBackward
from trainer.tracing.functions import specs_of

HEADS, KEY_HEADS, DEPTH = 4, 2, 8
TOKENS = packed_rows([[13, 1, 7], [], [3, 15]], 21)  # The last of three blocks is not full.
SOURCES = packed_rows([[2, 20, 5], [], [4, 4]], 29)
FORMS = {
    "causal": Visibility(TOKENS, TOKENS, causal=True),
    "window": Visibility(TOKENS, TOKENS, max_distance=3),
    "cross": Visibility(TOKENS, SOURCES, is_cross=True),
}


def drawn_inputs(visibility, dtype="float32"):
    rng = np.random.default_rng(0)
    rows, length = visibility.queries.examples.shape
    key_shape = (rows, KEY_HEADS, visibility.keys.examples.shape[1], DEPTH)
    shapes = [(rows, HEADS, length, DEPTH), key_shape, key_shape]
    return [tf.cast(rng.normal(size=shape), dtype) for shape in shapes]


def attend(visibility, queries, keys, values):
    mask = dataclasses.replace(PLAIN.mask(visibility), cap=2.0)
    noise = DropoutRng(tf.constant(7)).over(visibility.queries.examples, visibility.queries.positions)
    dropout = noise.attention_dropout(HEADS, mask.key_positions, 0.3)
    mixed = PLAIN.attend(queries, (keys, values), mask, 0.5, dropout)
    # Nothing reads a padding token's output, and which other padding it sees is left open.
    return tf.where(tf.reshape(visibility.queries.examples, [-1, 1]) >= 0, mixed, 0)


def with_gradients(visibility, inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        mixed = attend(visibility, *inputs)
        loss = tf.reduce_sum(tf.sin(tf.cast(mixed, tf.float32)))
    return [mixed, *tape.gradient(loss, inputs)]


def assert_close(found, wanted, dtype="float32"):
    for ours, theirs in zip(found, wanted, strict=True):
        assert np.linalg.norm(tf.cast(ours, tf.float32) - theirs) < TOLERANCE[dtype] * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("form", "dtype", "xla"),
    [("causal", "bfloat16", True), ("window", "float16", False), ("cross", "float32", True)],
)
def test_results_and_gradients(monkeypatch, form, dtype, xla):
    visibility = FORMS[form]
    inputs = drawn_inputs(visibility, dtype)
    wanted = with_gradients(visibility, [tf.cast(each, tf.float32) for each in inputs])
    use_small_blocks(monkeypatch)
    assert PLAIN.mask(visibility).bias is None
    function = tf.function(lambda given: with_gradients(visibility, given), jit_compile=xla, autograph=False)
    assert_close(function(inputs), wanted, dtype)


def test_second_derivatives(monkeypatch):
    def gradients_of_penalty(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            _, *gradients = with_gradients(FORMS["causal"], inputs)
            penalty = sum(map(tf.nn.l2_loss, gradients))
        return tape.gradient(penalty, inputs)

    inputs = drawn_inputs(FORMS["causal"])
    wanted = gradients_of_penalty(inputs)
    use_small_blocks(monkeypatch)
    assert_close(tf.function(gradients_of_penalty, autograph=False)(inputs), wanted)


def test_no_scores_are_saved_for_the_backward_pass(monkeypatch):
    use_small_blocks(monkeypatch)
    inputs = drawn_inputs(FORMS["cross"])
    passes = ForwardAndBackward(
        lambda *given: attend(FORMS["cross"], *given), tuple(specs_of(inputs)), [True] * 3, compiled=False
    )
    _, saved = passes.forward(inputs)
    assert not [each.shape for each in saved if each.dtype.is_floating or each.dtype == tf.variant]


@pytest.mark.parametrize("length", [1, 2, 21])
def test_causal_attention_in_halves(length):
    tokens = packed_rows([[length], [1, length - 1] if length > 1 else [1]], length)
    visibility = Visibility(tokens, tokens, causal=True)
    inputs = drawn_inputs(visibility)
    found = with_gradients(visibility, inputs)
    # Under XLA all scores are computed at once.
    at_once = tf.function(lambda: with_gradients(visibility, inputs), jit_compile=True, autograph=False)()
    for ours, theirs in zip(found, at_once, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
