"""Holds cuDNN's attention to the plain path on this machine's GPUs. Runs as a process of its own."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from trainer.layers.attention import View, attend
from trainer.layers.fused_attention import Fusion
from trainer.layers.noise import Noise
from trainer.models.stack import mask

PASSED = "passed"
_TOLERANCE = {"float16": 5e-3, "bfloat16": 3e-2}  # of a tensor's norm: about five roundings
_NAMES = ("output", "query gradient", "key gradient", "value gradient")


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    rows: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    depth: int
    causal: bool
    cross: bool
    packed: bool
    dropout: float
    dtype: str


def _examples(trial: Trial, length: int, rng: np.random.Generator) -> np.ndarray:
    """A full row, rows with padding and, given three or more, a last row of filler."""
    used = rng.integers(length // 2, length, trial.rows)
    used[0] = length
    if trial.rows > 2:
        used[-1] = 0
    places = np.arange(length)
    owners = places * (3 if trial.packed else 1) // np.maximum(used, 1)[:, None]
    return np.where(places < used[:, None], owners, -1).astype(np.int32)


def _with_gradients(attention: Callable[..., tf.Tensor]) -> Callable[..., list[np.ndarray]]:
    @tf.function(jit_compile=True, autograph=False)
    def both(inputs: list[tf.Tensor], upstream: tf.Tensor, *examples: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = attention(*inputs, *examples)
        return [output, *tape.gradient(output, inputs, upstream)]

    return lambda *arrays: [each.numpy().astype(np.float32) for each in both(*arrays)]


def _fused(trial: Trial, dropout: float) -> Callable[..., list[np.ndarray]]:
    def attention(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, *examples: tf.Tensor) -> tf.Tensor:
        kernel = Fusion(trial.packed, trial.dtype).kernel(examples[0], examples[1], trial.causal)
        return kernel(queries, keys, values, dropout, "check")

    return _with_gradients(attention)


def _plain(trial: Trial) -> Callable[..., list[np.ndarray]]:
    def attention(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, *examples: tf.Tensor) -> tf.Tensor:
        visible = examples[0][:, :, None] == examples[1][:, None, :]
        if trial.causal:
            visible &= tf.range(trial.queries)[:, None] >= tf.range(trial.keys)
        return attend(queries, (keys, values), View(mask(visible), examples[1]), Noise(), None)

    return _with_gradients(attention)


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise Mismatch(complaint)


def check(trial: Trial) -> None:
    rng, dtype = np.random.default_rng(0), tf.as_dtype(trial.dtype).as_numpy_dtype

    def draw(heads: int, length: int) -> np.ndarray:
        return rng.standard_normal((trial.rows, heads, length, trial.depth), np.float32)

    askers = _examples(trial, trial.queries, rng)
    examples = [askers, _examples(trial, trial.keys, rng) if trial.cross else askers]
    real = (askers >= 0)[:, None, :, None]  # as in training, padding sends no gradient back
    drawn = [draw(trial.heads, trial.queries) * trial.depth**-0.5]
    drawn += [draw(trial.key_heads, trial.keys) for _ in range(2)]
    inputs, upstream = [each.astype(dtype) for each in drawn], draw(trial.heads, trial.queries) * real
    arguments = (inputs, upstream.astype(dtype), *examples)

    found = _fused(trial, 0.0)(*arguments)
    _require(all(np.isfinite(each).all() for each in found), "a result is not finite")
    # Rows are independent, and the plain path may not have room for them all.
    some = np.unique(np.linspace(0, trial.rows - 1, 4).astype(int))
    expected = _plain(trial)(*tf.nest.map_structure(lambda array: array[some], arguments))
    for name, ours, plain, counted in zip(_NAMES, found, expected, (real[some], 1, 1, 1), strict=True):
        error = np.linalg.norm((ours[some] - plain) * counted) / np.linalg.norm(plain * counted)
        _require(error < _TOLERANCE[trial.dtype], f"the {name} is {error:.1%} off the plain path's")
    if trial.dropout:
        _check_dropout(trial, arguments, found[0] * real, real)


def _check_dropout(trial: Trial, arguments: tuple, undropped: np.ndarray, real: np.ndarray) -> None:
    """The masks are cuDNN's own, so only their properties can be held to anything."""
    dropping, (inputs, upstream, *_) = _fused(trial, trial.dropout), arguments
    first, (second, *gradients) = dropping(*arguments)[0] * real, dropping(*arguments)
    _require(all(np.isfinite(each).all() for each in [second, *gradients]), "a result is not finite")
    noises = [each * real - undropped for each in (first, second)]
    lengths = np.linalg.norm(noises[0]) * np.linalg.norm(noises[1])
    _require(np.vdot(*noises) < 0.5 * lengths, "dropout draws the same mask at every call")
    _require(abs(np.vdot(first, undropped) / np.vdot(undropped, undropped) - 1) < 0.05, "dropout is biased")
    # The output is linear in the values, so these are equal when both passes drop the same weights.
    forward = np.sum(second * upstream.astype(np.float32), (2, 3)).reshape(trial.rows, trial.key_heads, -1)
    backward = np.sum(gradients[2] * inputs[2].astype(np.float32), (2, 3))
    error = np.linalg.norm(forward.sum(2) - backward) / np.linalg.norm(backward)
    _require(error < 0.1, "dropout's backward mask is not the forward one")


def main(listed: str) -> int:
    gpus = tf.config.get_visible_devices("GPU")
    kinds = {
        tf.config.experimental.get_device_details(gpu).get("device_name"): n for n, gpu in enumerate(gpus)
    }
    try:
        _require(kinds, "no GPU is visible")
        for index in kinds.values():
            with tf.device(f"/device:GPU:{index}"):
                for trial in json.loads(listed):
                    check(Trial(**trial))
    except (Mismatch, tf.errors.OpError) as error:
        print(" ".join(getattr(error, "message", str(error)).split()))
        return 1
    print(PASSED)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
