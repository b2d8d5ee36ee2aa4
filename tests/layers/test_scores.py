"""Attention with scores as large as Qwen2's, against PyTorch in float64 on the same rounded inputs."""

import re

import numpy as np
import pytest
import tensorflow as tf
import torch

from trainer.layers.attention.masks import Visibility
from trainer.layers.attention.scores import attention_scores, distance_scores
from trainer.layers.operations import PLAIN
from trainer.planning.kernels.trials import TOLERANCE, packed_rows

ROWS, HEADS, KEY_HEADS, LENGTH, DEPTH = 2, 4, 2, 12, 32
SCALE = DEPTH**-0.5  # It is no power of two, so scaling in half precision would round.
HALVES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
WITH_AND_WITHOUT_XLA = pytest.mark.parametrize("xla", [False, True])


def as_float64(tensor):
    return torch.tensor(tf.cast(tensor, tf.float64).numpy(), requires_grad=True)


def error(ours, theirs):
    return ((as_float64(ours) - theirs).norm() / theirs.norm()).item()


def large_inputs(dtype):
    """A bias on one feature of both queries and keys lifts every score to about 6,000."""
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(ROWS, HEADS, LENGTH, DEPTH))
    keys, values = rng.normal(size=(2, ROWS, KEY_HEADS, LENGTH, DEPTH))
    queries[..., 0] = keys[..., 0] = 184
    return [tf.cast(each, dtype) for each in (queries, keys, values)]


def assert_attends_as_pytorch(operations, dtype, xla):
    inputs = large_inputs(dtype)
    pull = tf.cast(np.random.default_rng(1).normal(size=(ROWS * LENGTH, HEADS * DEPTH)), dtype)

    @tf.function(jit_compile=xla, autograph=False)
    def attend(queries, keys, values):
        tokens = packed_rows([[LENGTH]] * ROWS, LENGTH)
        view = operations.mask(Visibility(tokens, tokens))
        with tf.GradientTape() as tape:
            tape.watch([queries, keys, values])
            mixed = operations.attend(queries, (keys, values), view, SCALE, None)
        return mixed, tape.gradient(mixed, [queries, keys, values], pull)

    mixed, (d_queries, d_keys, d_values) = attend(*inputs)
    queries, keys, values = map(as_float64, inputs)
    wanted = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
    wanted = wanted.transpose(1, 2).reshape(*pull.shape)
    wanted.backward(as_float64(pull))
    assert error(mixed, wanted) < TOLERANCE[dtype]
    assert error(d_values, values.grad) < TOLERANCE[dtype]
    assert error(d_keys, keys.grad) < TOLERANCE[dtype]
    # Softmax ignores what all keys share, so the biased feature's gradient is a sum that cancels to zero.
    assert error(d_queries[..., 1:], queries.grad[..., 1:]) < TOLERANCE[dtype]


@HALVES
@WITH_AND_WITHOUT_XLA
def test_large_scores_are_not_rounded(dtype, xla):
    assert_attends_as_pytorch(PLAIN, dtype, xla)


@HALVES
@WITH_AND_WITHOUT_XLA
def test_scores_against_distances_are_not_rounded(dtype, xla):
    tokens, keys, _ = large_inputs(dtype)
    vectors = tf.reshape(keys, [-1, HEADS, DEPTH])[:7]
    pull = tf.constant(np.random.default_rng(1).normal(size=(ROWS, HEADS, LENGTH, 7)), tf.float32)

    @tf.function(jit_compile=xla, autograph=False)
    def score(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            scores = distance_scores(*inputs, SCALE)
        return scores, tape.gradient(scores, inputs, pull)

    scores, gradients = score(tokens, vectors)
    twins = [as_float64(tokens), as_float64(vectors)]
    wanted = SCALE * torch.einsum("rhnd,mhd->rhnm", *twins)
    wanted.backward(as_float64(pull))
    np.testing.assert_allclose(scores, wanted.detach(), rtol=1e-6)
    for gradient, twin in zip(gradients, twins, strict=True):
        assert error(gradient, twin.grad) < TOLERANCE[dtype]


def test_xla_is_given_half_precision_factors_even_in_a_generation_loop():
    @tf.function(jit_compile=True, autograph=False)
    def loop(queries, turns):
        def body(turn, total):
            return turn + 1, total + attention_scores(queries, queries, SCALE)

        return tf.while_loop(lambda turn, _: turn < turns, body, (0, tf.zeros([2, 3, 3])))

    program = loop.experimental_get_compiler_ir(tf.ones([2, 3, 8], tf.float16), tf.constant(2))(stage="hlo")
    ((result, factors),) = re.findall(r"= (\w+)\S* dot\((.*?)\)", program)
    assert (result, re.findall(r"(\w+)\[", factors)) == ("f32", ["f16", "f16"])
