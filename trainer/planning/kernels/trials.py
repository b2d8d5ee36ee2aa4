"""Compares each kernel with plain TensorFlow ops on this machine's cards. It runs in a subprocess.

python -m trainer.planning.kernels.trials CAPABILITY PRECISION
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from trainer.kernels import ACTIVATION, ATTENTION, KERNELS, LOSS, NORM, KernelError
from trainer.kernels.launch import XlaLauncher
from trainer.kernels.norm.call import Branch, Normalisation
from trainer.layers.attention.masks import Segments, Visibility
from trainer.layers.dropout import DropoutRng
from trainer.layers.linear import Product
from trainer.layers.operations import PLAIN, Operations
from trainer.tracing.functions import map_tensors

# Relative to the norm of a result. In half precision this is about five roundings.
TOLERANCE = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 3e-2}
Tensors = dict[str, tf.Tensor]


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    """`run` gives named results from random inputs. Activations have the compute type, weights float32."""

    run: Callable[[Operations, Tensors], Tensors]
    activations: dict[str, tuple[int, ...]]
    weights: dict[str, tuple[int, ...]]
    differentiable: bool = True


def _noise(count: int) -> DropoutRng:
    return DropoutRng(tf.constant(7)).over(tf.range(count)).at("trial")


def packed_rows(lengths: list[list[int]], width: int) -> Segments:
    """Rows that pack examples of the given lengths, and end in padding."""
    examples = np.full((len(lengths), width), -1, np.int32)
    positions = np.zeros_like(examples)
    for row, sizes in enumerate(lengths):
        examples[row, : sum(sizes)] = np.repeat(np.arange(len(sizes)), sizes)
        positions[row, : sum(sizes)] = [position for size in sizes for position in range(size)]
    return Segments(tf.constant(examples), tf.constant(positions))


def attention_trial(
    visibility: Visibility,
    heads: int,
    num_kv_heads: int,
    depth: int,
    rate: float,
    read: list[int] | None = None,
) -> Trial:
    """If `read` is given, only the outputs at those flat indices count."""
    rows, length = visibility.queries.examples.shape
    key_length = visibility.keys.examples.shape[1]
    # The paths differ for a query that is padding or is not read, whose result is never used.
    is_used = visibility.queries.examples.numpy().reshape(-1) >= 0
    if read is not None:
        is_used &= np.isin(np.arange(rows * length), read)

    def run(operations: Operations, given: Tensors) -> Tensors:
        constants = map_tensors(lambda tensor: tf.constant(tensor.numpy()), visibility)
        mask = operations.mask(constants, None if read is None else tf.constant(read))
        dropout = _noise(rows * length).attention_dropout(heads, mask.key_positions, rate)
        keys_values = (given["keys"], given["values"])
        mixed = operations.attend(given["queries"], keys_values, mask, depth**-0.5, dropout)
        return {"mixed": mixed * tf.constant(is_used[:, None], mixed.dtype)}

    key_shape = (rows, num_kv_heads, key_length, depth)
    return Trial(run, {"queries": (rows, heads, length, depth), "keys": key_shape, "values": key_shape}, {})


def norm_trial(count: int, width: int, rate: float, centred: bool, keeps_sum: bool) -> Trial:
    """A centred norm comes with biases, as it does in the models."""

    def run(operations: Operations, given: Tensors) -> Tensors:
        by = Normalisation(given["weight"], given.get("shift"), 1e-5, given["branch"].dtype.name)
        branch = Branch(given["branch"], given.get("bias"), _noise(count).dropout(width, rate))
        residual = operations.add_then_normalise(given["stream"], branch, by, keeps_sum)
        return {"stream": residual.stream, "normed": residual.normed}

    activations: dict[str, tuple[int, ...]] = {"branch": (count, width)}
    weights: dict[str, tuple[int, ...]] = {"weight": (width,)}
    if centred:
        weights |= {"shift": (width,), "bias": (width,)}
    if keeps_sum:
        return Trial(run, activations, weights | {"stream": (count, width)})
    return Trial(run, activations | {"stream": (count, width)}, weights)


def activation_trial(count: int, width: int, name: str, rate: float, gated: bool, biased: bool) -> Trial:
    parts = ["gate", "up"] if gated else ["up"]

    def run(operations: Operations, given: Tensors) -> Tensors:
        products = [Product(given[part], given.get(f"{part} bias")) for part in parts]
        dropout = _noise(count).dropout(width, rate)
        return {"inner": operations.activate(products, name, dropout, given["up"].dtype.name)}

    biases: dict[str, tuple[int, ...]] = {f"{part} bias": (width,) for part in parts if biased}
    return Trial(run, dict.fromkeys(parts, (count, width)), biases)


def loss_trial(count: int, width: int, vocabulary: int, biased: bool, training: bool) -> Trial:
    labels = np.linspace(-1, vocabulary - 1, count).astype(np.int32)  # from padding (-1) to the highest id

    def run(operations: Operations, given: Tensors) -> Tensors:
        factor = tf.constant(3.0) if training else None
        scored = operations.cross_entropy(
            given["logits"], given.get("bias"), vocabulary, tf.constant(labels), factor
        )
        if training:
            return {"losses": scored.losses, "gradient": scored.d_logits}
        return {"losses": scored.losses, "likeliest": scored.likeliest}

    return Trial(run, {"logits": (count, width)}, {"bias": (width,)} if biased else {}, differentiable=False)


def start_up_trials() -> dict[str, list[Trial]]:
    """The forms that BERT and Llama use, over several tiles, with padding and an empty row."""
    tokens = packed_rows([[70, 9, 57], [100], []], 136)
    same_segment = Visibility(tokens, tokens)
    causal = Visibility(tokens, tokens, causal=True)
    return {
        ATTENTION: [attention_trial(same_segment, 2, 2, 64, 0.1), attention_trial(causal, 4, 2, 128, 0.0)],
        NORM: [norm_trial(40, 768, 0.1, True, False), norm_trial(40, 2048, 0.0, False, True)],
        ACTIVATION: [
            activation_trial(40, 3072, "gelu", 0.0, False, True),
            activation_trial(40, 1536, "silu", 0.1, True, False),
        ],
        LOSS: [loss_trial(8, 30592, 30522, True, True), loss_trial(8, 30592, 30522, False, False)],
    }


def results(trial: Trial, operations: Operations, given: Tensors) -> Tensors:
    """The trial's results in float32, and its inputs' gradients for fixed random output gradients."""
    with tf.GradientTape() as tape:
        tape.watch(given)
        found = {name: tf.cast(each, tf.float32) for name, each in trial.run(operations, given).items()}
    if not trial.differentiable:
        return found
    rng = np.random.default_rng(1)
    upstream = {
        name: tf.constant(rng.standard_normal(each.shape, np.float32)) for name, each in found.items()
    }
    gradients = tape.gradient(found, given, upstream)
    return found | {f"gradient of {name}": tf.cast(each, tf.float32) for name, each in gradients.items()}


def drawn_inputs(trial: Trial, precision: str) -> Tensors:
    rng = np.random.default_rng(0)
    return {
        name: tf.cast(rng.standard_normal(shape, np.float32), dtype)
        for shapes, dtype in ((trial.activations, precision), (trial.weights, "float32"))
        for name, shape in shapes.items()
    }


def check(trial: Trial, operations: Operations, precision: str, xla: bool = True) -> None:
    """Raises Mismatch unless the operations give the results of the plain maths in float32 on the CPU."""
    given = drawn_inputs(trial, precision)
    function = tf.function(
        lambda inputs: results(trial, operations, inputs), jit_compile=xla, autograph=False
    )
    found = function(given)
    with tf.device("/device:CPU:0"):
        expected = results(trial, PLAIN, {name: tf.cast(each, tf.float32) for name, each in given.items()})
    for name, wanted in expected.items():
        error = np.linalg.norm(found[name].numpy() - wanted.numpy()) / np.linalg.norm(wanted.numpy())
        if not error < TOLERANCE[precision]:
            raise Mismatch(f"its result '{name}' is {error:.1%} off the plain path's")


def failures(operations: Operations, precision: str, xla: bool = True) -> dict[str, str]:
    """What is wrong with each kernel that fails."""
    found = {}
    for kernel, trials in start_up_trials().items():
        try:
            for trial in trials:
                check(trial, operations, precision, xla)
        except (Mismatch, KernelError) as error:
            found[kernel] = str(error)
        except tf.errors.OpError as error:
            found[kernel] = f"it does not run ({' '.join(error.message.split())[:300]})"
    return found


def main(capability: str, precision: str) -> None:
    if not tf.config.get_visible_devices("GPU"):
        sys.exit("no GPU is visible")
    with tf.device("/device:GPU:0"):
        print(json.dumps(failures(Operations(XlaLauncher(int(capability)), KERNELS), precision)))


if __name__ == "__main__":
    main(*sys.argv[1:])
