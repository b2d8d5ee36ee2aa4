"""A gin file imports this, so that the first layout's update program needs more memory than a card has."""

import tensorflow as tf

from trainer.optim.optimizer import Optimizer
from trainer.tracing.functions import optimization_barrier

apply = Optimizer.apply
updaters = []


def apply_hungrily(optimizer, gradients, learning_rate, *more):
    updaters.append(id(optimizer))
    if len(updaters) == 1:
        (hoard,) = optimization_barrier(tf.fill([2**20, 2**12], learning_rate))
        learning_rate = tf.reduce_max(hoard)
    return apply(optimizer, gradients, learning_rate, *more)


Optimizer.apply = apply_hungrily
