"""4-bit matrices against bitsandbytes: quantising, dequantising and multiplying."""

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import safetensors.torch
import tensorflow as tf
import torch

from trainer.hub.files.bitsandbytes import join_quantized
from trainer.hub.files.tensors import open_tensors
from trainer.layers.quantization import nf4
from trainer.layers.quantization.matmul import dequantize, quantized_matmul


def drawn(seed):
    """Matrices whose last block or group may be short, with outliers, zeros and values on midpoints."""
    rng = np.random.default_rng(seed)
    shape = [(3, 7), (64, 64), (130, 257), (600, 512)][seed % 4]
    matrix = (rng.standard_normal(shape) * rng.lognormal(-4, 1, (shape[0], 1))).astype(np.float32)
    if matrix.size > 256:
        flat = matrix.reshape(-1)
        flat[64:128] = 0
        flat[128:192] = np.resize([1, *(nf4.TABLE[1:] + nf4.TABLE[:-1]) / 2], 64)
    return matrix


def stored_by_bitsandbytes(matrix, folder, **options):
    """Our reading of the file, and bitsandbytes' own dequantised values."""
    nibbles, state = bnb.quantize_4bit(torch.tensor(matrix), **options)
    tensors = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
    safetensors.torch.save_file(tensors | {"weight": nibbles}, folder / "model.safetensors")
    ours = join_quantized(open_tensors([folder / "model.safetensors"]), lambda name: False, "the model")
    assert list(ours) == ["weight"]
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile C++ for each shape.
        return ours["weight"].read_quantized(), bnb.dequantize_4bit(nibbles, state).numpy()


def on_device(matrix, xla):
    run = tf.function(
        lambda packed: dequantize(packed, matrix.format, matrix.shape, tf.float32), jit_compile=xla
    )
    return run(matrix.packed).numpy()


@pytest.mark.parametrize("seed", range(8))
def test_our_nibbles_are_bitsandbytes(seed):
    matrix = drawn(seed)
    ours = nf4.quantize(matrix)
    nibbles, state = bnb.quantize_4bit(torch.tensor(matrix), quant_type="nf4", compress_statistics=True)
    np.testing.assert_array_equal(ours.parts.nibbles[: len(nibbles)], nibbles.numpy().ravel())
    np.testing.assert_array_equal(ours.parts.table, state.code)
    np.testing.assert_allclose(ours.parts.scale_table, state.state2.code, rtol=1e-6)

    # Its own CPU and CUDA encoders round the scales differently, so ours must only be as near the truth.
    true_scales = bnb.quantize_4bit(torch.tensor(matrix), quant_type="nf4")[1].absmax.numpy()
    their_scales = (bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset).numpy()
    slack = 1e-6 * true_scales.max()
    assert (np.abs(ours.scales() - true_scales) <= np.abs(their_scales - true_scales) + slack).all()


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (0, {"quant_type": "nf4", "compress_statistics": True, "quant_storage": torch.bfloat16}),
        (1, {"quant_type": "fp4"}),
        (2, {"quant_type": "nf4", "compress_statistics": True}),
        (3, {"quant_type": "nf4", "compress_statistics": True, "quant_storage": torch.float32}),
        (6, {"quant_type": "nf4", "blocksize": 128}),
        (7, {"quant_type": "fp4", "compress_statistics": True, "blocksize": 32}),
    ],
    ids=str,
)
def test_dequantising_equals_bitsandbytes_in_every_bit(tmp_path, seed, options):
    ours, theirs = stored_by_bitsandbytes(drawn(seed), tmp_path, **options)
    np.testing.assert_array_equal(ours.dequantize(), theirs)
    np.testing.assert_array_equal(on_device(ours, xla=False), theirs)
    np.testing.assert_array_equal(on_device(ours, xla=True), theirs)


def test_the_product_and_its_first_two_derivatives_are_the_dequantised_matrix():
    matrix = nf4.quantize(drawn(2))
    values = tf.constant(np.random.default_rng(0).standard_normal((5, 257), np.float32))

    def derivatives(multiply):
        with tf.GradientTape() as outer:
            outer.watch(values)
            with tf.GradientTape() as inner:
                inner.watch(values)
                product = tf.sin(multiply(values))
            first = inner.gradient(product, values)
        return product, first, outer.gradient(first, values)

    ours = derivatives(lambda x: quantized_matmul(x, tf.constant(matrix.packed), matrix.format, matrix.shape))
    plain = derivatives(lambda x: x @ matrix.dequantize().T)
    for found, wanted in zip(ours, plain, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
