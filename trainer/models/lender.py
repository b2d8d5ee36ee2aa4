"""What a model asks of whoever holds its sharded weights. This one is for a model that holds them all."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.layers.parameters import Parameter
from trainer.layers.recomputation import recomputed


class Lender:
    """A `block` is named by its path."""

    by_block = False  # whether a block has its weights only inside `run` and `run_with_gradient`

    def load(self, value_of: Callable[[Parameter], np.ndarray], paths: Container[str]) -> None:
        """Gives the sharded weights among `paths` their values."""

    def run(self, block: str, function: Callable[[], Any], after: tf.Tensor) -> Any:
        """The result of a function of the block's weights, which are fetched once `after` is there."""
        return function()

    def run_with_gradient(
        self, block: str, function: Callable[..., tf.Tensor], inputs: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        """Keeps only `inputs` for the backward pass. No other activation gets a gradient through it."""
        return recomputed(function)(*inputs)

    def anywhere(self, flag: tf.Tensor) -> tf.Tensor:
        """For the condition of a loop over blocks: replicas that share weights must all go on, or none."""
        return flag
