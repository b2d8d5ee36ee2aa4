"""One graph serves all layers of a kind, forward and backward, with and without recomputation."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import jobs
from trainer.layers.block import Block
from trainer.layers.block_graphs import run_with_gradient
from trainer.tracing.backward_graph import ForwardAndBackward
from trainer.tracing.functions import specs_of


def layer(weight, hidden, shift):
    """Its gradient needs a shape, an axis and a permutation, which XLA must know at compile time."""
    halves = tf.split(tf.transpose(tf.tanh(hidden @ weight + shift)), 2)
    return [tf.reshape(tf.concat(halves[::-1], 0), [tf.shape(hidden)[0], -1])]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("xla", [False, True])
def test_gradients_are_those_of_the_function_itself(xla, recompute):
    weight, values, bias = tf.constant([[0.5, -1.0], [0.25, 2.0]]), tf.eye(2), tf.ones(2)
    passes = ForwardAndBackward(layer, specs_of((weight, values, bias)), [True] * 3, xla)

    def gradients(run):
        def through_two_layers(weight, values, bias):
            with tf.GradientTape() as tape:
                tape.watch([weight, values, bias])
                total = tf.reduce_sum(tf.sin(run(weight, *run(weight, values, bias), bias)))
            return tape.gradient(total, [weight, values, bias])

        return tf.function(through_two_layers, jit_compile=xla, autograph=False)(weight, values, bias)

    shared = gradients(lambda weight, *inputs: run_with_gradient(passes, [weight], inputs, recompute))
    for ours, plain in zip(shared, gradients(layer), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-6)
        assert np.all(plain != 0)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("xla", [False, True])
def test_a_gradient_penalty_has_the_gradient_of_the_function_itself(xla, recompute):
    weight, values, bias = tf.constant([[0.5, -1.0], [0.25, 2.0]]), tf.eye(2), tf.ones(2)
    passes = ForwardAndBackward(layer, specs_of((weight, values, bias)), [True] * 3, xla)

    def gradient(run):
        def of_the_penalty(weight, values):
            with tf.GradientTape() as outer:
                outer.watch(weight)
                with tf.GradientTape() as inner:
                    inner.watch(values)
                    total = tf.reduce_sum(tf.sin(run(weight, *run(weight, values, bias), bias)))
                penalty = tf.nn.l2_loss(inner.gradient(total, values))
            return outer.gradient(penalty, weight)

        return tf.function(of_the_penalty, jit_compile=xla, autograph=False)(weight, values)

    shared = gradient(lambda weight, *inputs: run_with_gradient(passes, [weight], inputs, recompute))
    np.testing.assert_allclose(shared, gradient(layer), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "task"), [("bert", "classification"), ("llama", "causal_lm")])
def test_a_deeper_model_traces_no_more_blocks(zoo, monkeypatch, family, task):
    run = Block.run
    traces = []
    monkeypatch.setattr(Block, "run", lambda *given: traces.append(1) or run(*given))
    counts = []
    for layers in (3, 12):
        traces.clear()
        model = zoo.model(family, task, num_hidden_layers=layers)
        session = jobs.session(zoo.job(task, Model_name=model, Model_dropout=0.1, Model_lora_rank=2))
        session.runner(jobs.first_call(session))
        counts.append(len(traces))
    assert counts[0] == counts[1] <= 3
