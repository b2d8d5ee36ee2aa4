"""Runs the kernels' own sources on a CPU, in Triton's interpreter, in the place of XLA's call."""

import collections
import importlib
import threading

import numpy as np
import tensorflow as tf
import torch

from trainer.kernels import KERNELS
from trainer.layers.operations import Operations

# The interpreter keeps its state in globals, and TensorFlow runs independent calls side by side.
ONE_AT_A_TIME = threading.Lock()


class Interpreter:
    """A launcher. `launched` counts the calls that have run, and `spoil` may change their results."""

    def __init__(self, spoil=None):
        self.launched = collections.Counter()
        self.spoil = spoil

    def __call__(self, launch):
        function = getattr(
            importlib.import_module(f"trainer.kernels.{launch.kernel}.triton"), launch.function
        )
        # XLA passes the pointers by position.
        assert function.arg_names[: len(launch.operands | launch.results)] == [
            *launch.operands,
            *launch.results,
        ]

        def run(*arrays):
            given = {
                name: torch.from_numpy(np.array(array))
                for name, array in zip(launch.given, arrays, strict=True)
            }
            # As on a card, results start as rubbish, so a cell that the kernel forgets will show.
            made = {
                name: torch.from_numpy(
                    np.full(spec.shape, -7 if spec.dtype.is_integer else np.nan, spec.dtype.name)
                )
                for name, spec in launch.wanted.items()
            }
            pointers = dict.fromkeys(launch.operands | launch.results) | given | made
            with ONE_AT_A_TIME, np.errstate(all="ignore"):
                self.launched[launch.kernel, launch.function] += 1
                function[launch.grid](**pointers, **launch.constants)
            return [each.numpy() for each in made.values()]

        specs = launch.wanted
        results = tf.numpy_function(run, list(launch.given.values()), [spec.dtype for spec in specs.values()])
        results = dict(zip(specs, tf.nest.flatten(results), strict=True))
        results = {name: tf.ensure_shape(result, specs[name].shape) for name, result in results.items()}
        return self.spoil(launch, results) if self.spoil else results


def interpreted(spoil=None):
    return Operations(Interpreter(spoil), KERNELS)
