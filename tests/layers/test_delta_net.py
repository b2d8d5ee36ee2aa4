"""Gated DeltaNet over several chunks, and between packed examples."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from tests.models.test_parity import our_logits
from tests.support import jobs
from trainer.layers.delta_net.rule import DeltaInputs, chunked_delta_rule


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_packed_rows_give_the_outputs_and_gradients_of_transformers_loop_over_each_example(xla):
    lengths = [70, 1, 57, 5, 90]  # Examples end inside a chunk and at its edge, and one spans two edges.
    torch.manual_seed(0)
    queries, keys, values, weights = (torch.randn(1, sum(lengths), 2, size) for size in (4, 4, 3, 3))
    rates = torch.rand(1, sum(lengths), 2)
    theirs = [queries, torch.nn.functional.normalize(keys, dim=-1), values, -0.05 * rates.flip(1), rates]
    theirs = [each.requires_grad_() for each in theirs]
    examples = zip(*(each.split(lengths, 1) for each in theirs), strict=True)
    wanted = torch.cat([torch_recurrent_gated_delta_rule(*each, None, False)[0] for each in examples], 1)
    (wanted * weights).sum().backward()

    @tf.function(jit_compile=xla)
    def run(inputs):
        starts = np.concatenate([np.arange(length) == 0 for length in lengths])[None]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            queries, keys, values, log_decays, rates = inputs
            prepared = DeltaInputs(queries / 2, keys, values, log_decays[..., None], rates[..., None])
            outputs, _ = chunked_delta_rule(prepared, tf.constant(starts))
            total = tf.reduce_sum(outputs * weights.numpy())
        return outputs, tape.gradient(total, inputs)

    outputs, gradients = run([tf.constant(each.detach().numpy()) for each in theirs])
    np.testing.assert_allclose(outputs, wanted.detach(), atol=2e-5)
    for gradient, twin in zip(gradients, theirs, strict=True):
        np.testing.assert_allclose(gradient, twin.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen3.5", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_changing_one_packed_example_leaves_its_neighbours_unchanged(zoo, family):
    session = jobs.session(zoo.job("causal_lm", family, Data_max_length=64, Training_batch_size=16))
    feed = session.loader.load_batch(1)
    (batch,) = jobs.micro_batches(session, feed)
    ids = batch.examples["tokens/ids"].numpy()
    cells = feed.placement.cells["tokens"]
    owners = np.repeat(np.arange(16), feed.placement.examples.lengths["tokens"])
    rows = cells // ids.shape[1]
    fullest = max(set(rows), key=lambda row: len(set(owners[rows == row])))
    is_changed = owners == owners[cells == fullest * ids.shape[1]]
    assert (rows[~is_changed] == fullest).any()

    ids.flat[cells[is_changed]] = 9
    before = our_logits(session, feed, batch.examples)
    after = our_logits(session, feed, batch.examples | {"tokens/ids": tf.constant(ids)})
    np.testing.assert_array_equal(after[~is_changed], before[~is_changed])
    assert np.abs(after - before)[is_changed].max() > 0.1
